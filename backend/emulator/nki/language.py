"""The functions of `nki.language`. Its arithmetic is one instruction into a new tile, with no broadcasting."""

import dataclasses
import types
from collections.abc import Sequence

from neuron_hf.backend.emulator.nki import cores, isa
from neuron_hf.backend.emulator.nki.operators import ACTIVATIONS
from neuron_hf.backend.emulator.nki.tensors import HBM, ON_CHIP, Buffer, DType, Tensor, allocate

affine_range = sequential_range = static_range = range
tile_size = types.SimpleNamespace(
    pmax=cores.PARTITIONS,
    gemm_stationary_fmax=cores.STATIONARY_COLUMNS,
    gemm_moving_fmax=cores.MOVING_COLUMNS,
    psum_bank_fmax=cores.BANK_BYTES // 4,
    psum_num_banks=cores.PSUM_BANKS,
    sbuf_fmax_bytes=cores.SBUF_BYTES,
)


@dataclasses.dataclass(frozen=True)
class Operator:
    """`nl.add` and its kind: the `op` of an instruction, or a function of tiles."""

    nki_operator: str

    def __call__(self, x: Tensor | float, y: Tensor | float | None = None, *, dtype: DType | None = None) -> Tensor:
        name = f"nl.{self.nki_operator}"
        cores.require((y is None) == (self.nki_operator in ACTIVATIONS), f"{name}: wrong number of operands.")
        tile, other = (x, y) if isinstance(x, Tensor) else (y, x)
        isa.check_buffers(name, ON_CHIP, operand=tile)
        assert isinstance(tile, Tensor)
        result = ndarray(tile.shape, dtype or tile.dtype)
        if other is None:
            isa.activation(result, self, tile)
        elif isinstance(other, Tensor):
            isa.tensor_tensor(result, tile, other, self)
        else:
            isa.tensor_scalar(result, tile, self, other, reverse0=tile is y)
        return result


def ndarray(shape: Sequence[int], dtype: DType, buffer: Buffer = Buffer.sbuf, name: str = "") -> Tensor:
    return allocate(shape, dtype, buffer)


def zeros(shape: Sequence[int], dtype: DType, buffer: Buffer = Buffer.sbuf, name: str = "") -> Tensor:
    tile = allocate(shape, dtype, buffer)
    isa.memset(tile, 0)
    return tile


def load(src: Tensor, dtype: DType | None = None) -> Tensor:
    isa.check_buffers("nl.load", HBM, src=src)
    tile = ndarray(src.shape, dtype or src.dtype)
    isa.dma_copy(tile, src)
    return tile


def store(dst: Tensor, value: Tensor) -> None:
    isa.check_buffers("nl.store", HBM, dst=dst)
    isa.check_buffers("nl.store", (Buffer.sbuf,), value=value)
    isa.dma_copy(dst, value)


def ds(start: int, size: int) -> slice:
    return slice(start, start + size)


def program_ndim() -> int:
    return int(cores.current().count > 1)


def program_id(axis: int = 0) -> int:
    cores.require(axis == 0, "The launch grid has one axis.")
    return cores.current().index


def num_programs(axes: int = 0) -> int:
    cores.require(axes == 0, "The launch grid has one axis.")
    return cores.current().count
