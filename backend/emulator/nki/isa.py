"""The instructions of `nki.isa`, each with the limits that NKI 0.6 states for Trn2.

Parameters have AWS's names and places. Those that choose an engine or a mode of transfer are left out.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neuron_hf.backend.emulator.nki import cores
from neuron_hf.backend.emulator.nki.cores import KernelError, require
from neuron_hf.backend.emulator.nki.operators import ACTIVATIONS, BINARY, REDUCTIONS
from neuron_hf.backend.emulator.nki.tensors import (
    BY_MATMUL,
    HBM,
    ON_CHIP,
    UNWRITTEN,
    Buffer,
    DType,
    Tensor,
    emit,
    is_float,
    itemsize,
    view_of,
)

reduce_cmd = enum.Enum("reduce_cmd", "idle reset reduce reset_reduce")
_Command = reduce_cmd  # a parameter takes the other name
_SBUF, _PSUM, _DMA = (Buffer.sbuf,), (Buffer.psum,), (Buffer.sbuf, *HBM)
_TRANSPOSES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}

Name = str | None
Operand = Tensor | float


def dma_copy(dst: Tensor, src: Tensor, *, name: Name = None) -> None:
    check_buffers("dma_copy", _DMA, dst=dst, src=src)
    require(dst.size == src.size, f"dma_copy: {dst} and {src} differ in their number of elements.")
    if dst.buffer is src.buffer is Buffer.sbuf:
        require(dst.shape[0] == src.shape[0], f"dma_copy: {dst} and {src} differ in their partitions.")
    emit(dst, [src], lambda: _copied(src, dst))


def dma_transpose(dst: Tensor, src: Tensor, axes: Sequence[int] | None = None, *, name: Name = None) -> None:
    check_buffers("dma_transpose", _SBUF, dst=dst)
    check_buffers("dma_transpose", _DMA, src=src)
    order = _TRANSPOSES.get(src.ndim, ())
    require(order and tuple(axes or order) == order, f"dma_transpose: the axes are one of {[*_TRANSPOSES.values()]}.")
    require(dst.dtype is src.dtype and itemsize(src.dtype) > 1, "dma_transpose: needs one dtype, of 2 or 4 bytes.")
    require(dst.shape == tuple(src.shape[axis] for axis in order), f"dma_transpose: {dst} is not {src} transposed.")
    emit(dst, [src], lambda: view_of(src).values.transpose(order))


def nc_matmul(
    dst: Tensor, stationary: Tensor, moving: Tensor, *, accumulate: bool | None = None, name: Name = None
) -> None:
    check_buffers("nc_matmul", _PSUM, dst=dst)
    check_buffers("nc_matmul", _SBUF, stationary=stationary, moving=moving)
    (depth, rows), (moving_depth, columns) = _extent(stationary), _extent(moving)
    require(depth == moving_depth, f"nc_matmul: {stationary} and {moving} differ in their partitions.")
    require(rows <= cores.STATIONARY_COLUMNS, f"nc_matmul: stationary has over {cores.STATIONARY_COLUMNS} columns.")
    require(columns <= cores.MOVING_COLUMNS, f"nc_matmul: moving has over {cores.MOVING_COLUMNS} columns.")
    require(_extent(dst) == (rows, columns), f"nc_matmul: dst is {dst}, and the product is [{rows}, {columns}].")
    require(dst.dtype is DType.float32, "nc_matmul: dst must be float32.")
    require(is_float(stationary.dtype) and is_float(moving.dtype), "nc_matmul: the inputs must be floats.")
    require(
        (stationary.dtype is DType.float32) == (moving.dtype is DType.float32),
        "nc_matmul: if one input is float32, both must be.",
    )
    require(_in_one_bank(dst), "nc_matmul: dst must lie inside one PSUM bank.")
    marks = view_of(dst).marks
    adds = bool((marks != UNWRITTEN).any()) if accumulate is None else accumulate
    require(not adds or (marks == BY_MATMUL).all(), "nc_matmul: it can accumulate only onto what a matmul wrote.")
    cores.current().flops[moving.dtype.name] += 2 * depth * rows * columns
    emit(
        dst, [stationary, moving], lambda: _rows(stationary).T @ _rows(moving) + (_rows(dst) if adds else 0), BY_MATMUL
    )


def tensor_copy(dst: Tensor, src: Tensor, *, name: Name = None) -> None:
    _check_alike("tensor_copy", dst=dst, src=src)
    emit(dst, [src], lambda: _copied(src, dst))


def tensor_tensor(dst: Tensor, data1: Tensor, data2: Tensor, op: Any, *, name: Name = None) -> None:
    _check_alike("tensor_tensor", dst=dst, data1=data1, data2=data2)
    require(not data1.buffer is data2.buffer is Buffer.psum, "tensor_tensor: at most one input may be in PSUM.")
    function = _function("tensor_tensor", op, BINARY)
    exact = all(x.dtype in (DType.int32, DType.uint32) and x.buffer is Buffer.sbuf for x in (dst, data1, data2))
    kind = np.int64 if exact else np.float32
    emit(dst, [data1, data2], lambda: function(_rows(data1, kind), _rows(data2, kind)))


def tensor_scalar(
    dst: Tensor,
    data: Tensor,
    op0: Any,
    operand0: Operand,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Operand | None = None,
    reverse1: bool = False,
    *,
    name: Name = None,
) -> None:
    _check_alike("tensor_scalar", dst=dst, data=data)
    require((op1 is None) == (operand1 is None), "tensor_scalar: op1 and operand1 go together.")
    steps = [(op0, operand0, reverse0)] + ([] if operand1 is None else [(op1, operand1, reverse1)])
    for _, operand, _ in steps:
        _check_column("tensor_scalar", operand, data)
    _emit_steps("tensor_scalar", dst, data, steps)


def scalar_tensor_tensor(
    dst: Tensor,
    data: Tensor,
    op0: Any,
    operand0: Operand,
    op1: Any,
    operand1: Tensor,
    reverse0: bool = False,
    reverse1: bool = False,
    name: Name = None,
) -> None:
    _check_alike("scalar_tensor_tensor", dst=dst, data=data, operand1=operand1)
    _check_column("scalar_tensor_tensor", operand0, data)
    require(
        not data.buffer is operand1.buffer is Buffer.psum, "scalar_tensor_tensor: at most one input may be in PSUM."
    )
    _emit_steps("scalar_tensor_tensor", dst, data, [(op0, operand0, reverse0), (op1, operand1, reverse1)])


def tensor_reduce(
    dst: Tensor,
    op: Any,
    data: Tensor,
    axis: int | Sequence[int],
    negate: bool = False,
    keepdims: bool = False,
    name: Name = None,
) -> None:
    check_buffers("tensor_reduce", ON_CHIP, dst=dst, data=data)
    function, axes = _function("tensor_reduce", op, REDUCTIONS), [axis] if isinstance(axis, int) else list(axis)
    kept = data.ndim - len(axes)
    require(
        0 < kept < data.ndim and axes == [*range(kept, data.ndim)], "tensor_reduce: only the last free axes reduce."
    )
    extent = (data.shape[0], math.prod(data.shape[1:kept]))
    require(_extent(dst) == extent, f"tensor_reduce: dst is {dst}, and the result is {list(extent)}.")
    emit(dst, [data], lambda: function.reduce(_rows(data).reshape(*extent, -1), axis=2) * (-1 if negate else 1))


def activation(
    dst: Tensor,
    op: Any,
    data: Tensor,
    bias: Operand | None = None,
    scale: Operand = 1.0,
    reduce_op: Any = None,
    reduce_res: Tensor | None = None,
    reduce_cmd: _Command = _Command.idle,
    name: Name = None,
) -> None:
    _check_alike("activation", dst=dst, data=data)
    shift = 0.0 if bias is None else bias
    _check_column("activation", scale, data)
    _check_column("activation", shift, data, any_dtype=True)
    function = _function("activation", op, ACTIVATIONS)
    require(isinstance(reduce_cmd, _Command), "activation: reduce_cmd is a member of nki.isa.reduce_cmd.")
    adds = reduce_cmd in (_Command.reduce, _Command.reset_reduce)
    if adds or reduce_op is not None:
        _function("activation's row sum", reduce_op, {"add": np.add})
    sums = cores.current().row_sums[view_of(data).first_partition :][: data.shape[0]]

    def result() -> np.ndarray:
        values = function(_rows(data) * _rows(scale) + _rows(shift))
        if reduce_cmd in (_Command.reset, _Command.reset_reduce):
            sums[...] = 0
        if adds:
            sums[...] += values.sum(1, keepdims=True)
        return values

    emit(dst, [data, scale, shift], result)
    if reduce_res is not None:
        check_buffers("activation", ON_CHIP, reduce_res=reduce_res)
        _check_column("activation", reduce_res, data, any_dtype=True)
        emit(reduce_res, [], lambda: sums)


def reciprocal(dst: Tensor, data: Tensor, name: Name = None) -> None:
    _check_alike("reciprocal", dst=dst, data=data)
    emit(dst, [data], lambda: 1 / _rows(data))


def iota(
    dst: Tensor, pattern: Sequence[Sequence[int]], offset: int = 0, channel_multiplier: int = 0, name: Name = None
) -> None:
    check_buffers("iota", _SBUF, dst=dst)
    numbers = [offset, channel_multiplier, *(number for pair in pattern for number in pair)]
    require(all(isinstance(n, int) and -(2**31) <= n < 2**31 for n in numbers), "iota: it takes 32-bit integers.")
    require(
        len(pattern) <= 4 and math.prod(count for _, count in pattern) == _extent(dst)[1],
        f"iota: the counts of at most four [step, count] pairs must multiply to the free size of {dst}.",
    )
    axes = [(channel_multiplier, dst.shape[0]), *pattern]
    emit(dst, [], lambda: np.asarray(offset + sum(np.ix_(*(step * np.arange(n) for step, n in axes)))).astype(np.int32))


def memset(dst: Tensor, value: float, *, name: Name = None) -> None:
    check_buffers("memset", ON_CHIP, dst=dst)
    require(isinstance(value, int | float if is_float(dst.dtype) else int), f"memset: {value!r} does not suit {dst}.")
    emit(dst, [], lambda: np.full(dst.shape, value))


def check_buffers(instruction: str, allowed: tuple[Buffer, ...], **tensors: Any) -> None:
    for role, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.buffer not in allowed:
            names = " or ".join(buffer.name for buffer in allowed)
            raise KernelError(f"{instruction}: {role} must be a tensor in {names}, not {tensor!r}.")


def _check_alike(instruction: str, **tiles: Tensor) -> None:
    check_buffers(instruction, ON_CHIP, **tiles)
    if len({_extent(tile) for tile in tiles.values()}) > 1:
        raise KernelError(f"{instruction}: nothing is broadcast, so partitions and free sizes must agree: {tiles}.")


def _check_column(instruction: str, operand: Any, data: Tensor, any_dtype: bool = False) -> None:
    if isinstance(operand, int | float):
        return
    check_buffers(instruction, ON_CHIP, operand=operand)
    require(_extent(operand) == (data.shape[0], 1), f"{instruction}: {operand} is not one column of {data}.")
    require(any_dtype or operand.dtype is DType.float32, f"{instruction}: the column {operand} must be float32.")


def _function(instruction: str, op: Any, table: dict[str, Any]) -> Any:
    name = getattr(op, "nki_operator", None)
    if name not in table:
        raise KernelError(f"{instruction}: the operator is one of nki.language's {', '.join(table)}, not {op!r}.")
    return table[name]


def _emit_steps(instruction: str, dst: Tensor, data: Tensor, steps: list[tuple[Any, Operand, bool]]) -> None:
    functions = [_function(instruction, op, BINARY) for op, _, _ in steps]

    def result() -> np.ndarray:
        values = _rows(data)
        for function, (_, operand, reverse) in zip(functions, steps, strict=True):
            sides = (_rows(operand), values) if reverse else (values, _rows(operand))
            values = function(*sides).astype(np.float32, copy=False)
        return values

    emit(dst, [data, *(operand for _, operand, _ in steps)], result)


def _extent(tile: Tensor) -> tuple[int, int]:
    return tile.shape[0], tile.size // tile.shape[0]


def _rows(operand: Operand, kind: type = np.float32) -> np.ndarray:
    if isinstance(operand, Tensor):
        return view_of(operand).values.astype(kind, copy=False).reshape(operand.shape[0], -1)
    return np.asarray(operand, kind)


def _copied(src: Tensor, dst: Tensor) -> np.ndarray:
    """A cast goes through float32."""
    return view_of(src).values if src.dtype is dst.dtype else _rows(src)


def _in_one_bank(tile: Tensor) -> bool:
    values = view_of(tile).values
    whole = values if values.base is None else values.base
    start = (values.ctypes.data - whole.ctypes.data) % whole.strides[0]
    end = start + sum((size - 1) * stride for size, stride in zip(values.shape[1:], values.strides[1:], strict=True))
    return start // cores.BANK_BYTES == end // cores.BANK_BYTES
