"""Assembles `nki`, `nki.language` and `nki.isa` from listed names, so that none offers what AWS's lacks."""

from types import ModuleType
from typing import Any

from neuron_hf.backend.emulator.nki import isa, language, torch_api
from neuron_hf.backend.emulator.nki.operators import ACTIVATIONS, BINARY
from neuron_hf.backend.emulator.nki.tensors import Buffer, DType

_ISA = """
    activation dma_copy dma_transpose iota memset nc_matmul reciprocal reduce_cmd scalar_tensor_tensor tensor_copy
    tensor_reduce tensor_scalar tensor_tensor
"""
_LANGUAGE = """
    affine_range ds load ndarray num_programs program_id program_ndim sequential_range static_range store tile_size
    zeros
"""


def fill(module: ModuleType) -> None:
    def lacks(name: str) -> Any:
        raise AttributeError(
            f"neuron-hf's model of NKI has no {module.__name__}.{name}. docs/kernels.md lists what it has; "
            "anything else needs AWS's SDK."
        )

    vars(module).update(_contents(module.__name__), __getattr__=lacks, __doc__="Provided by neuron-hf's emulator.")


def _contents(name: str) -> dict[str, Any]:
    if name == "nki":
        return _take(torch_api, "jit simulate")
    if name == "nki.isa":
        return _take(isa, _ISA)
    operators = {op: language.Operator(op) for op in (*BINARY, *ACTIVATIONS)}
    return _take(language, _LANGUAGE) | operators | dict(DType.__members__) | dict(Buffer.__members__)


def _take(source: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}
