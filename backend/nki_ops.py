"""NKI kernels as PyTorch operators, over AWS's packages or the emulator's model of them."""

import importlib
from collections.abc import Callable
from typing import Any

from neuron_hf import backend
from neuron_hf.backend.aws import PACKAGE


def missing() -> str | None:
    """Why kernels cannot run here, or None if they can."""
    if not backend.available():
        return "there is no neuron device"
    try:
        importlib.import_module("nki.isa")  # PyPI's `nki` is an empty placeholder, which imports
    except ImportError as error:
        return f"NKI is not installed ({error})"
    package = importlib.import_module(PACKAGE)
    if not (hasattr(package, "nki_op") and hasattr(package, "wrap_nki")):
        return "this torch-neuronx has no `nki_op` or no `wrap_nki`"
    return None


def nki_op(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Makes an operator of an annotated function that calls wrapped kernels and writes to none of its inputs."""
    return importlib.import_module(PACKAGE).nki_op(f"neuron_hf::{name}", mutates_args={})


def wrap_nki(kernel: Any) -> Callable[..., Any]:
    """The kernel, traceable. It takes no grid, so torch-neuronx gives it the cores of the surrounding program."""
    return importlib.import_module(PACKAGE).wrap_nki(kernel)
