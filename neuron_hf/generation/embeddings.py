"""Prompts that enter the decoder as embeddings: the caller's own, or those that a model makes of text and images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import xxhash

from neuron_hf.model.architecture import Architecture
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.recurrence import CACHE_NAMES
from neuron_hf.model.structure import Attention

_NEUTRAL = frozenset({*CACHE_NAMES, "use_cache", "return_dict", "logits_to_keep", "cache_position"})

Cached = Sequence[tuple[torch.Tensor, torch.Tensor]]  # each layer's keys and values


class FirstCall(NamedTuple):
    """Of the decoder, by stock `generate`."""

    arguments: dict[str, Any]
    run: Callable[[], Cached] | None = None  # makes that call, op by op, and gives [rows, heads, tokens, size] each


@dataclass(frozen=True, eq=False)
class Embedded:
    """One prompt, on the host. Equal prompts share one instance."""

    values: torch.Tensor  # [tokens, width]
    positions: torch.Tensor  # [axes, tokens]; an image has a time, a height and a width
    has_ids: bool
    cached: Cached = ()  # [tokens, heads, size] each, for a prompt that the engine cannot prefill

    @property
    def shift(self) -> int:
        """What the position of the text after it differs by from its place."""
        return int(self.positions[0, -1]) - (len(self.values) - 1)


def read(call: FirstCall, mask: torch.Tensor, architecture: Architecture, has_ids: bool) -> list[Embedded]:
    """The call's rows are those of `mask`. Raises `Unsupported`.

    Some models treat images apart inside the decoder, by a mask of their own or by adding to its layers. Their own
    forward prefills those prompts, and the engine decodes the text after them.
    """
    given = {name: x for name, x in call.arguments.items() if x is not None and x is not False and name not in _NEUTRAL}
    values, positions, own_mask = (
        given.pop(name, None) for name in ("inputs_embeds", "position_ids", "attention_mask")
    )
    if values is None or values.shape[:2] != mask.shape:
        raise Unsupported("its decoder is not given one embedding for each token")
    has_our_mask = own_mask is None or (isinstance(own_mask, torch.Tensor) and torch.equal(own_mask != 0, mask != 0))
    is_plain, axes = has_our_mask and not given, architecture.position_axes
    if not is_plain and (call.run is None or any(architecture.structure.states) or architecture.tp_size > 1):
        raise Unsupported(f"its decoder is given `{min(given)}`" if given else "it builds its own attention mask")
    positions = (mask != 0).cumsum(1) - 1 if positions is None else positions
    positions = positions[-axes:] if positions.ndim == 3 and len(positions) in (axes, axes + 1) else positions
    if positions.ndim == 3 and len(positions) != axes:
        raise Unsupported(f"its positions have {len(positions)} axes")
    positions = positions.expand(axes, *mask.shape)
    if (positions[:, :, -1] != positions.masked_fill(mask == 0, 0).amax((0, 2))).any():
        raise Unsupported("a prompt ends in an image")

    cached = () if is_plain or call.run is None else _checked(call.run(), mask, architecture.structure.attention)
    distinct: dict[tuple[int, ...], Embedded] = {}

    def of_row(row: int) -> Embedded:
        real = mask[row] != 0
        own = values[row, real].detach(), positions[:, row, real]
        layers = [(keys[row, :, real].transpose(0, 1), held[row, :, real].transpose(0, 1)) for keys, held in cached]
        telling = *own, *(layers[-1] if layers else ())
        key = tuple(xxhash.xxh3_128_intdigest(x.contiguous().view(torch.uint8).numpy().data) for x in telling)
        return distinct.setdefault(key, Embedded(*own, has_ids, layers))

    return [of_row(row) for row in range(len(mask))]


def _checked(cached: Cached, mask: torch.Tensor, layers: Sequence[Attention | None]) -> Cached:
    rows, tokens = mask.shape
    wanted = [x and [(rows, x.key_heads, tokens, size) for size in (x.key_size, x.value_size)] for x in layers]
    if [[part.shape for part in layer] for layer in cached] != wanted:
        raise Unsupported("its cache does not hold the keys and values of each layer")
    return cached
