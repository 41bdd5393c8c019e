"""The C++ core. Importing this module builds it if need be."""

from typing import Any

from neuron_hf.backend.emulator import build

core: Any = build.load()
