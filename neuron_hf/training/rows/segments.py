"""Runs a recurrent block on its rows a segment at a time, so that its program does not grow with their length."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from neuron_hf.backend.regions import region
from neuron_hf.model import interfaces, miniature, recurrence, self_check
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.recurrence import State
from neuron_hf.shapes.shape import MULTIPLE
from neuron_hf.training.rows import padding
from neuron_hf.training.rows.calls import Arguments

_TOKENS = 7  # in each of the check's two segments


def check(block: nn.Module, width: int, arguments: Mapping[str, object]) -> State:
    """Raises `Unsupported` unless a host copy gives the same in two segments as it does in one call."""
    forward, generator = interfaces.bare_forward(block), torch.Generator().manual_seed(0)
    with miniature.on_host():
        copy, hidden = padding.on_host(block, generator), torch.randn(1, 2 * _TOKENS, width, generator=generator)
        given = padding.example(arguments, {"b": 1} | dict.fromkeys("qke", 2 * _TOKENS), generator)
        try:
            expected, found = forward(copy, hidden, **given), []
            states = (state := recurrence.state_of(copy, hidden, given)).zeros(1, "cpu")
            for part, cut in zip(hidden.split(_TOKENS, 1), _cut(given, 2), strict=True):
                output, states = recurrence.advance(forward, copy, None, part, cut, state.argument, states)
                found.append(output)
        except (Unsupported, AttributeError, RuntimeError, ValueError, TypeError, IndexError):
            found = []
    if not (found and self_check.agree(torch.cat(found, 1), interfaces.hidden_of(expected), hidden)):
        raise Unsupported("it cannot go on from a carried state")  # and a whole scan would be a program for each token
    return state


def run(
    forward: interfaces.LayerForward,
    module: nn.Module,
    seed: Tensor | None,
    hidden: Tensor,
    rows: tuple[int, int],
    arguments: Arguments,
    state: State,
    routers: list[dict[str, Tensor]],
) -> tuple[Tensor, ...]:
    """The output in the slots of the input, and each router's logits."""
    count = rows[1] // MULTIPLE if rows[1] % MULTIPLE == 0 else 1
    parts, cuts, seeds, states = _split(hidden, arguments, seed, rows, count, state)
    outputs, logits = [], []
    for part, cut, own_seed in zip(parts, cuts, seeds, strict=True):
        # Or the first segment would be a program of its own.
        states = {key: x if x.requires_grad else x.requires_grad_(part.requires_grad) for key, x in states.items()}
        output, states = _compiled_segment(forward, module, own_seed, part, cut, state.argument, states)
        outputs.append(output)
        logits.append([table["logits"] for table in routers])
    joined = [_joined(list(each), rows[0], rows[0] * rows[1]) for each in zip(*logits, strict=True)]
    return _joined(outputs, rows[0], len(hidden)), *joined


def _cut(arguments: Arguments, count: int) -> list[Arguments]:
    def part(index: int) -> Callable[[str, Tensor], Tensor]:
        def of(name: str, tensor: Tensor) -> Tensor:
            axes = [place for place, axis in enumerate(padding.axes_of(name, tensor)) if axis in "qk"]
            if len(axes) != 1:
                raise Unsupported("it attends too")
            return tensor.chunk(count, axes[0])[index].clone(memory_format=torch.contiguous_format)

        return of

    return [padding.each_tensor(arguments, part(index)) for index in range(count)]


@region("the segments of a recurrent block")
def _split(
    hidden: Tensor,
    arguments: Arguments,
    seed: Tensor | None,
    rows: tuple[int, int],
    count: int,
    state: State,
) -> tuple[list[Tensor], list[Arguments], list[Tensor | None], dict[str, Tensor]]:
    parts = hidden[: rows[0] * rows[1]].view(*rows, -1).chunk(count, 1)
    seeds = [None if seed is None else seed ^ index for index in range(count)]
    states = state.zeros(rows[0], hidden.device)
    return [part.clone(memory_format=torch.contiguous_format) for part in parts], _cut(arguments, count), seeds, states


@region("the joining of segments")
def _joined(parts: list[Tensor], rows: int, slots: int) -> Tensor:
    flat = torch.cat([part.view(rows, -1, part.size(-1)) for part in parts], 1).flatten(0, 1)
    return flat if slots == len(flat) else nn.functional.pad(flat, (0, 0, 0, slots - len(flat)))


_compiled_segment = region("a segment of a recurrent block")(recurrence.advance)
