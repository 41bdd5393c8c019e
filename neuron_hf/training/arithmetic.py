"""The least arithmetic that this process's packed calls asked for, and what the device spent beside it.

The minimum takes each distinct token once through the layers and back, attends to just the tokens that it sees, and
applies the head at labelled positions only. A multiply-add is two FLOPs.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from neuron_hf import backend
from neuron_hf.model.architecture import Architecture
from neuron_hf.model.structure import Attention
from neuron_hf.shapes.work import weights_met
from neuron_hf.training.layout import PADDING
from neuron_hf.training.passes import Pass

MINIMUM = "minimum"
EXCESS = PADDED, ATTENTION, RECOMPUTED, HEAD = "padding", "attention", "recomputation", "head"
GENERATION = "generation"  # all that the device counted in it, which has no part in the minimum
UNPACKED = "unpacked calls"  # for which no minimum is known
COUNTED = "counted"  # the device's own total, where it keeps one
TOKENS, SLOTS = "tokens", "slots"

totals: Counter[str] = Counter()


def note_layers(architecture: Architecture, passes: Sequence[Pass], depths: np.ndarray, recomputed: np.ndarray) -> None:
    """`recomputed` is [passes, layers]."""
    chosen, ranks = (
        getattr(architecture.config, "num_experts_per_tok", None),
        architecture.tp_size * architecture.cp_size,
    )
    seen = np.concatenate([depths.ravel()[x.placed.tokens[x.placed.tokens != PADDING]] for x in passes]) + 1
    slots, lengths = (np.array([getattr(x.shape, name) for x in passes]) for name in ("tokens", "length"))
    goes_back, codes = False, passes[0].rows.sequences * (passes[0].rows.sequences > 1)
    for layer, attention, again in zip(
        architecture.layers, architecture.structure.attention, recomputed.T, strict=True
    ):
        met, trained = weights_met(layer, chosen)
        trained *= torch.is_grad_enabled()
        goes_back |= bool(trained)
        forward = 2 * met / ranks
        a_token = forward * (1 + goes_back) + 2 * trained / ranks
        attention = attention or Attention(None, 0, 0, 0, 0)
        heads, window = attention.heads / ranks, attention.window or lengths.max()
        needed = 2 * heads * (attention.key_size + attention.value_size) * np.minimum(seen, window).sum()
        spent = 4 * heads * (attention.key_size + codes) * slots * np.where(window < lengths, window, lengths / 2)
        least = needed * (1 + 2 * goes_back)
        totals[MINIMUM] += int(a_token * len(seen) + least)
        totals[PADDED] += int(a_token * (slots.sum() - len(seen)))
        totals[ATTENTION] += int(spent.sum() * (1 + 2.5 * goes_back) - least)  # the kernel works its scores out again
        totals[RECOMPUTED] += int((forward * slots + spent) @ again)
    totals.update({TOKENS: len(seen), SLOTS: int(slots.sum())})


def note_head(weights: int, positions: int, slots: int, needed: int, spent: float) -> None:
    """`needed` and `spent` count matmuls with the head's `weights`."""
    totals[MINIMUM] += 2 * weights * positions * needed
    totals[HEAD] += int(2 * weights * (slots * spent - positions * needed))


def so_far() -> Counter[str]:
    return Counter({**totals, COUNTED: backend.counters().flops or 0})


def over_the_minimum(spent: Mapping[str, float]) -> dict[str, float]:
    """As shares of the minimum, for the difference between two results of `so_far`. Empty if nothing is known."""
    if spent.get(UNPACKED) or not spent.get(MINIMUM):
        return {}
    excess = {name: spent.get(name, 0) for name in EXCESS}
    if spent.get(COUNTED):
        excess["other"] = spent[COUNTED] - spent[MINIMUM] - spent.get(GENERATION, 0) - sum(excess.values())
    return {name: flops / spent[MINIMUM] for name, flops in excess.items()}
