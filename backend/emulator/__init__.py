"""An emulated `neuron` device in host memory, as strict as the real one. docs/emulator.md says what it models."""

import torch  # noqa: F401  (it may start the emulator, which must not meet one of its own modules half imported)
