"""A strict NumPy model of NKI on Trn2. It runs a kernel's own source, and shows nothing about compiling it.

`install` runs inside `import torch`, so the model itself loads only when one of its names is asked for.
"""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

MODULES = ("nki", "nki.language", "nki.isa")


def install() -> None:
    # Ahead of any `nki` on disk, whose kernels could not run on the emulated device.
    sys.meta_path.insert(0, _Finder())
    vars(sys.modules["torch_neuronx"])["__getattr__"] = _from_torch_neuronx


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self, is_package=name == "nki") if name in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        from neuron_hf.backend.emulator.nki import surface

        surface.fill(module)


def _from_torch_neuronx(name: str) -> Any:
    if name not in ("nki_op", "wrap_nki"):
        raise AttributeError(f"module 'torch_neuronx' has no attribute {name!r}")
    from neuron_hf.backend.emulator.nki import torch_api

    return getattr(torch_api, name)
