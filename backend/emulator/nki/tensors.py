"""A kernel's tensors: their dtypes, buffers and views, and the one way in which an instruction writes to them."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neuron_hf.backend.emulator.nki import cores
from neuron_hf.backend.emulator.nki.cores import KernelError, require

DType = enum.Enum("DType", "float32 bfloat16 float16 int32 uint32 int16 uint16 int8 uint8")
Buffer = enum.Enum("Buffer", "sbuf psum shared_hbm private_hbm")
ON_CHIP = (Buffer.sbuf, Buffer.psum)
HBM = (Buffer.shared_hbm, Buffer.private_hbm)
UNWRITTEN, WRITTEN, BY_MATMUL = range(3)
_FRESH_INTEGER = 4


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def held_as(dtype: DType) -> np.dtype:
    """NumPy has no bfloat16, so those values are kept in float32, rounded."""
    return np.dtype("float32" if dtype is DType.bfloat16 else dtype.name)


def itemsize(dtype: DType) -> int:
    return 2 if dtype is DType.bfloat16 else held_as(dtype).itemsize


def cast(values: np.ndarray, dtype: DType) -> np.ndarray:
    if dtype is DType.bfloat16:
        values = values.astype(np.float32, copy=False)
        bits = values.view(np.uint32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
        return np.where(np.isnan(values), values, nearest_even.view(np.float32))
    if values.dtype.kind == "f" and not is_float(dtype):
        values = np.rint(values)
    return values.astype(held_as(dtype), copy=False)


@dataclasses.dataclass(eq=False)
class Allocation:
    dtype: DType
    buffer: Buffer
    lifetime: cores.Lifetime
    written: bool = False


@dataclasses.dataclass(frozen=True)
class View:
    allocation: Allocation
    values: np.ndarray
    marks: np.ndarray  # how each element was last written
    first_partition: int = 0
    whole: bool = False


class Tensor:
    """What a kernel holds. As in NKI, it has no arithmetic, no assignment and no way to read a value."""

    __iter__ = None

    def __init__(self, view: View) -> None:
        self._view = view
        self.shape: tuple[int, ...] = view.values.shape
        self.ndim, self.size = view.values.ndim, view.values.size
        self.dtype, self.buffer = view.allocation.dtype, view.allocation.buffer

    def __getitem__(self, key: Any) -> "Tensor":
        view, parts = self._view, _spelt_out(key, self.shape)
        first = view.first_partition
        if self.buffer in ON_CHIP:
            parts[0] = _as_slice(parts[0])
            require(parts[0].step == 1, "A slice of the partition dimension has a step of 1.")
            first += parts[0].start
        if sum(isinstance(part, slice) for part in parts) < (2 if self.buffer in ON_CHIP else 1):
            parts[-1] = _as_slice(parts[-1])
        index = tuple(parts)
        return Tensor(View(view.allocation, view.values[index], view.marks[index], first))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise KernelError("A tensor cannot be assigned to. Pass the slice as an instruction's `dst`.")

    def __bool__(self) -> bool:
        raise KernelError("A tensor's values are not known when the kernel's Python runs.")

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)} in {self.buffer.name}"

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        view, on_chip = self._view, self.buffer in ON_CHIP
        require(math.prod(shape) == self.size and min(shape) > 0, f"{self} cannot be reshaped to {shape}.")
        require((view.values[0] if on_chip else view.values).flags.c_contiguous, "`reshape` needs contiguous elements.")
        if on_chip:
            require(len(shape) > 1 and shape[0] == self.shape[0], "`reshape` cannot move data between partitions.")
        return Tensor(dataclasses.replace(view, values=view.values.reshape(shape), marks=view.marks.reshape(shape)))


def view_of(tensor: Tensor) -> View:
    return tensor._view


def allocate(shape: Sequence[int], dtype: DType, buffer: Buffer) -> Tensor:
    core = cores.current()
    require(isinstance(dtype, DType), f"{dtype!r} is not a dtype of nki.language.")
    require(isinstance(buffer, Buffer), f"{buffer!r} is not a buffer of nki.language.")
    require(
        isinstance(shape, tuple | list) and shape and all(isinstance(size, int) and size > 0 for size in shape),
        f"A shape is a tuple of positive integers, not {shape!r}.",
    )
    room = math.prod(shape[1:]) * itemsize(dtype)
    lifetime = cores.Lifetime(-(-room // cores.BANK_BYTES) if buffer is Buffer.psum else room)
    if buffer in ON_CHIP:
        require(len(shape) > 1, f"SBUF and PSUM tensors must have at least 2 dimensions, not {shape}.")
        require(shape[0] <= cores.PARTITIONS, f"A tile has at most {cores.PARTITIONS} partitions, not {shape[0]}.")
        (core.sbuf if buffer is Buffer.sbuf else core.psum).append(lifetime)
    values = np.empty(shape, held_as(dtype))
    if core.computes:
        values.fill(np.nan if is_float(dtype) else _FRESH_INTEGER)
    return _whole(Allocation(dtype, buffer, lifetime), values)


def argument(values: np.ndarray, dtype: DType) -> Tensor:
    return _whole(Allocation(dtype, Buffer.shared_hbm, cores.Lifetime(0)), values)


def emit(dst: Tensor, sources: Sequence[Any], result: Callable[[], np.ndarray], mark: int = WRITTEN) -> None:
    """One instruction. `result` is called only if the core computes."""
    core, target = cores.current(), view_of(dst)
    core.step += 1
    for tensor in (dst, *sources):
        if isinstance(tensor, Tensor):
            _check_first_partition(tensor)
            core.touch(view_of(tensor).allocation.lifetime)
            core.moved_bytes += tensor.size * itemsize(tensor.dtype) if tensor.buffer in HBM else 0
    target.allocation.written = True
    if core.computes:
        target.values[...] = cast(result(), dst.dtype).reshape(dst.shape)
    if core.computes or dst.buffer is Buffer.psum:
        target.marks[...] = mark


def _whole(allocation: Allocation, values: np.ndarray) -> Tensor:
    return Tensor(View(allocation, values, np.zeros(values.shape, np.uint8), whole=True))


def _check_first_partition(tensor: Tensor) -> None:
    first, count = view_of(tensor).first_partition, tensor.shape[0]
    multiple = 32 if count <= 32 else 64 if count <= 64 else 128
    if first % multiple:
        raise KernelError(f"A tile of {count} partitions starts at a multiple of {multiple}, not at {first}.")


def _as_slice(part: int | slice) -> slice:
    return part if isinstance(part, slice) else slice(part, part + 1, 1)


def _spelt_out(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """One integer or full slice a dimension. NumPy would clip a slice that runs over the end; NKI refuses it."""
    parts = list(key) if isinstance(key, tuple) else [key]
    gap = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    given = parts[:gap] + parts[gap + 1 :]
    require(len(given) <= len(shape), f"{len(given)} indices are too many for the shape {shape}.")
    given[gap:gap] = [slice(None)] * (len(shape) - len(given))
    return [_within(part, size) for part, size in zip(given, shape, strict=True)]


def _within(part: Any, size: int) -> int | slice:
    if isinstance(part, int) and -size <= part < size:
        return part % size
    if isinstance(part, slice):
        start, stop = part.start or 0, size if part.stop is None else part.stop
        start, stop, step = start + size * (start < 0), stop + size * (stop < 0), part.step or 1
        if 0 <= start < stop <= size and step > 0:
            return slice(start, stop, step)
    raise KernelError(f"The index {part!r} is out of bounds for a size of {size}, empty, or not an integer or slice.")
