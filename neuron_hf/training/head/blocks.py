"""Logits exist only as blocks: a tile of positions by a chunk of the vocabulary, all of one shape."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from neuron_hf.backend.regions import region
from neuron_hf.backend.transfer import upload
from neuron_hf.shapes.shape import round_up

BLOCK_ELEMENTS = 2**25  # at most 128 MB for each fp32 temporary


class Transform(NamedTuple):
    """From the projection's raw output to the logits of the distribution."""

    dtype: torch.dtype  # of the matmul's operands; all that follows it is fp32
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def apply(self, raw: torch.Tensor) -> torch.Tensor:
        if self.softcap is not None:
            return torch.tanh(raw * (self.scale / self.softcap)) * (self.softcap / self.temperature)
        return raw if self.scale == self.temperature else raw * (self.scale / self.temperature)

    def pull_back(self, gradient: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """The gradient of the raw output, from that of the logits."""
        if self.softcap is not None:
            gradient = gradient * (1 - (logits * (self.temperature / self.softcap)).square())
        return gradient if self.scale == self.temperature else gradient * (self.scale / self.temperature)


class Projection(NamedTuple):
    weight: torch.Tensor  # [vocabulary, width]
    bias: torch.Tensor | None
    transform: Transform

    def chunk(self, columns: range) -> "Projection":
        bias = None if self.bias is None else self.bias.detach()[columns.start : columns.stop]
        return Projection(self.weight.detach()[columns.start : columns.stop], bias, self.transform)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.logits_from(self.product(hidden))

    def product(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden.to(self.transform.dtype) @ self.weight.to(self.transform.dtype).T

    def logits_from(self, product: torch.Tensor) -> torch.Tensor:
        return self.transform.apply(product.float() if self.bias is None else product.float() + self.bias.float())

    def raw_pairs(self, hidden: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """The raw output for one id a position, with no rounding of the product."""
        raw = (self.rounded(hidden) * self.rounded(self.weight.index_select(0, ids))).sum(1)
        return raw if self.bias is None else raw + self.bias.index_select(0, ids).float()

    def rounded(self, operand: torch.Tensor) -> torch.Tensor:
        return operand.to(self.transform.dtype).float()


class Side(NamedTuple):
    hidden: torch.Tensor  # [slots, width] on the device
    slots: torch.Tensor  # [positions] on the host
    projection: Projection


class Sums(NamedTuple):
    """fp32 gradient accumulators of one block, added to in place. Those of a frozen head are None."""

    hidden: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None

    def add(self, raw_gradient: torch.Tensor, hidden: torch.Tensor, chunk: Projection) -> None:
        dtype = chunk.transform.dtype
        operand = raw_gradient.to(dtype)
        self.hidden.add_(operand @ chunk.weight.to(dtype))
        if self.weight is not None:
            self.weight.add_(operand.T @ hidden.to(dtype))
        if self.bias is not None:
            self.bias.add_(raw_gradient.sum(0))


def split_vocabulary(size: int, tile: int) -> list[range]:
    """Equal chunks where a nearby divisor allows: a shorter last chunk is a program of its own."""
    fewest = -(-size * tile // BLOCK_ELEMENTS)
    count = next((count for count in range(fewest, 2 * fewest + 1) if size % count == 0), fewest)
    step = -(-size // count)
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def upload_tiles(values: torch.Tensor, tile: int, fill: float = 0) -> list[torch.Tensor]:
    """Host values, one for each position, as device tiles. No position at all still gives one tile."""
    padding = values.new_full((round_up(max(len(values), 1), tile) - len(values), *values.shape[1:]), fill)
    return list(upload(torch.cat([values, padding])).split(tile))


def refuse_second_derivatives() -> None:
    """Call it in a backward pass, where autograd records only under `create_graph`."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "`create_graph=True` asks for second derivatives through the model, which compiled programs do not have. "
            "Set NEURON_HF_DISABLE=fixed_path,accelerate_loop to run it op by op, with a compile for each new shape."
        )


class Blocks:
    """The blocks of one call: the hidden states at `slots`, by the whole vocabulary."""

    def __init__(self, hidden: torch.Tensor, slots: torch.Tensor, projection: Projection, tile: int) -> None:
        self.positions = len(slots)
        self.tile = tile
        self.projection = projection
        self.columns = split_vocabulary(len(projection.weight), tile)
        self.chunks = [projection.chunk(columns) for columns in self.columns]
        self._slots = upload_tiles(slots, tile)
        self._source = (hidden.shape, hidden.dtype)
        self.tiles = [hidden.detach().index_select(0, part) for part in self._slots]

    def by_position(self, downloaded: list[torch.Tensor]) -> torch.Tensor:
        """[positions, chunks, figures] in float64, from one [tile, figures] result a block in chunk-major order."""
        stacked = torch.stack(downloaded).view(len(self.chunks), -1, downloaded[0].size(-1))
        return stacked.transpose(0, 1)[: self.positions].double()

    def gradients(
        self, add_block: Callable[[int, int, Sums], None], weight_trains: bool, bias_trains: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """Of hidden states, weight and bias. `add_block(tile, chunk, sums)` adds one block's share.

        Chunk by chunk, so that only one chunk of the weight's gradient is ever held in fp32.
        """
        refuse_second_derivatives()
        weight, bias, _ = self.projection
        largest = len(self.columns[0])
        of_weight = _Gradient(weight, largest) if weight_trains else None
        of_bias = _Gradient(bias, largest) if bias is not None and bias_trains else None
        of_tiles = [torch.zeros_like(tile, dtype=torch.float32) for tile in self.tiles]
        for chunk, columns in enumerate(self.columns):
            sums = [gradient.sum_for(columns) if gradient else None for gradient in (of_weight, of_bias)]
            for tile, of_tile in enumerate(of_tiles):
                add_block(tile, chunk, Sums(of_tile, *sums))
            for gradient in filter(None, (of_weight, of_bias)):
                gradient.finish(columns)
        shape, dtype = self._source
        of_hidden = of_tiles[0].new_zeros(shape)
        for slots, of_tile in zip(self._slots, of_tiles, strict=True):
            of_hidden.index_add_(0, slots, of_tile)
        return of_hidden.to(dtype), of_weight.whole if of_weight else None, of_bias.whole if of_bias else None


class _Gradient:
    """Of a weight or a bias. One that is narrower than fp32 is summed in a buffer that every chunk reuses."""

    def __init__(self, parameter: torch.Tensor, largest_chunk: int) -> None:
        wide = parameter.dtype == torch.float32
        self.whole = torch.zeros_like(parameter) if wide else torch.empty_like(parameter)
        self._buffer = None if wide else torch.zeros_like(self.whole[:largest_chunk], dtype=torch.float32)

    def sum_for(self, columns: range) -> torch.Tensor:
        return self.whole[columns.start : columns.stop] if self._buffer is None else self._buffer[: len(columns)]

    def finish(self, columns: range) -> None:
        if self._buffer is not None:
            _move(self.sum_for(columns), self.whole[columns.start : columns.stop])


@region("the rounding of the LM head's gradient")
def _move(total: torch.Tensor, destination: torch.Tensor) -> None:
    destination.copy_(total)
    total.zero_()
