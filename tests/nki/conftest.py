import torch  # noqa: F401  (it starts the emulator, which provides `nki`)
