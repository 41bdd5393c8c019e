"""A block's call in the caller's own rows, padded to a planned length."""

from functools import partial

import torch
from torch import Tensor, nn

from neuron_hf.backend.regions import region
from neuron_hf.backend.transfer import send
from neuron_hf.model import copies, interfaces
from neuron_hf.model.recurrence import State
from neuron_hf.shapes.plan import Plan
from neuron_hf.training import layers
from neuron_hf.training.rows import padding, segments
from neuron_hf.training.rows.arrangement import Arrangement
from neuron_hf.training.rows.calls import Arguments, LaidOut, Run, Shared


def lay_out(
    plan: Plan,
    shared: Shared,
    block: nn.Module,
    hidden: Tensor,
    arguments: Arguments,
    implied: padding.Implied | None,
    state: State | None,
    routers: dict[int, int],
) -> LaidOut:
    if implied is not None:
        if (key := (implied, hidden.size(1), hidden.dtype if padding.is_eager(block) else None)) not in shared.masks:
            shared.masks[key] = padding.implied_mask(*key)
        arguments = arguments | {padding.MASK: shared.masks[key]}

    encoded = arguments.get(padding.ENCODED)
    real = {"b": len(hidden), "q": hidden.size(1), "k": hidden.size(1), "e": 0 if encoded is None else encoded.size(1)}
    size, length = plan.rows(max(real["q"], real["e"]))
    lengths = plan.row_lengths if encoded is None else plan.row_lengths[-1:]  # or each pair of them is a program
    arrangement = Arrangement(real["b"], real["q"], size, length if length in lengths else lengths[-1])
    by_piece, run = _uploaded(arguments, real, arrangement, shared), partial(_run, block, routers, state)

    def others() -> list[tuple[Run, Arguments]]:
        one, least = padding.smallest(arguments), dict.fromkeys("bqke", 1)
        shapes = [Arrangement(1, 1, size, other) for other in lengths if other != arrangement.padded_length]
        return [(partial(run, each), _uploaded(one, least, each, Shared())[0]) for each in shapes]

    return LaidOut(arrangement.states(hidden), by_piece, partial(run, arrangement), others)


def _uploaded(arguments: Arguments, real: padding.Sizes, arrangement: Arrangement, shared: Shared) -> list[Arguments]:
    sizes = {"b": arrangement.pieces * arrangement.rows_a_piece} | dict.fromkeys("qke", arrangement.padded_length)

    def upload(name: str, tensor: Tensor) -> tuple[Tensor, ...]:
        whole, axis = padding.padded(name, tensor, real, sizes), padding.axes_of(name, tensor).find("b")
        return send([whole]) * arrangement.pieces if axis < 0 else send(whole.split(arrangement.rows_a_piece, axis))

    def piece(index: int, name: str, tensor: Tensor) -> Tensor:
        return shared.pieces(tensor, (name, arrangement), partial(upload, name, tensor))[index]

    return [padding.each_tensor(arguments, partial(piece, index)) for index in range(arrangement.pieces)]


def _run(
    block: nn.Module,
    routers: dict[int, int],
    state: State | None,
    shape: Arrangement,
    arguments: Arguments,
    seed: Tensor | None,
    hidden: Tensor,
) -> tuple[Tensor, ...]:
    module = copies.with_interfaces(block, settings=interfaces.experts_settings(block))
    forward, recorded = interfaces.bare_forward(module), layers.watch_routers(module, routers)
    rows = shape.rows_a_piece, shape.padded_length
    if state is not None:
        return segments.run(forward, module, seed, hidden, rows, arguments, state, recorded)
    return _run_block(forward, module, seed, hidden, rows, arguments), *layers.recorded_logits(recorded)


@region("a block of the row layout")
def _run_block(
    forward: interfaces.LayerForward,
    module: nn.Module,
    seed: Tensor | None,
    hidden: Tensor,
    rows: tuple[int, int],
    arguments: Arguments,
) -> Tensor:
    """The output in the slots of the input."""
    used = rows[0] * rows[1]
    with interfaces.dropout_from(seed):
        flat = interfaces.hidden_of(forward(module, hidden[:used].view(*rows, -1), **arguments)).flatten(0, 1)
    return flat if used == len(hidden) else torch.nn.functional.pad(flat, (0, 0, 0, len(hidden) - used))
