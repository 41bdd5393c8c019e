"""Prompts that enter the decoder as embeddings: the caller's own, or those that a model makes of text and images."""

from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.recurrence import CACHE_NAMES

_NEUTRAL = frozenset({*CACHE_NAMES, "use_cache", "return_dict", "logits_to_keep", "cache_position"})


@dataclass(frozen=True, eq=False)
class Embedded:
    """One prompt, on the host. Equal prompts share one instance."""

    values: torch.Tensor  # [tokens, width]
    positions: torch.Tensor  # [axes, tokens]; an image has a time, a height and a width
    has_ids: bool

    @property
    def shift(self) -> int:
        """What the position of the text after it differs by from its place."""
        return int(self.positions[0, -1]) - (len(self.values) - 1)


def read(arguments: dict[str, Any], mask: torch.Tensor, axes: int, has_ids: bool) -> list[Embedded]:
    """From the arguments of the decoder's first call, whose rows are those of `mask`. Raises `Unsupported`."""
    given = {name: x for name, x in arguments.items() if x is not None and x is not False and name not in _NEUTRAL}
    values, positions, own_mask = (
        given.pop(name, None) for name in ("inputs_embeds", "position_ids", "attention_mask")
    )
    if given:
        raise Unsupported(f"its decoder is given `{min(given)}`")
    if values is None or values.shape[:2] != mask.shape:
        raise Unsupported("its decoder is not given one embedding for each token")
    if own_mask is not None and not (isinstance(own_mask, torch.Tensor) and torch.equal(own_mask != 0, mask != 0)):
        raise Unsupported("it builds its own attention mask")
    positions = (mask != 0).cumsum(1) - 1 if positions is None else positions
    positions = positions[-axes:] if positions.ndim == 3 and len(positions) in (axes, axes + 1) else positions
    if positions.ndim == 3 and len(positions) != axes:
        raise Unsupported(f"its positions have {len(positions)} axes")
    positions = positions.expand(axes, *mask.shape)
    if (positions[:, :, -1] != positions.masked_fill(mask == 0, 0).amax((0, 2))).any():
        raise Unsupported("a prompt ends in an image")

    distinct: dict[tuple[int, ...], Embedded] = {}

    def of_row(row: int) -> Embedded:
        own = values[row, mask[row] != 0].detach(), positions[:, row, mask[row] != 0]
        key = tuple(xxhash.xxh3_128_intdigest(x.contiguous().view(torch.uint8).numpy().data) for x in own)
        return distinct.setdefault(key, Embedded(*own, has_ids))

    return [of_row(row) for row in range(len(mask))]
