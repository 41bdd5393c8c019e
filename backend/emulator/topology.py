"""Which core each rank sits on, and the groups of cores that the runtime cannot connect."""

import json
import os
from typing import Any

from neuron_hf.backend.emulator import runtime

_seats: dict[int, tuple[int, int]] = {}  # by global rank: the first rank of its node, and its core


def meet(options: Any, ranks: list[int]) -> None:
    """Every rank of a new group calls it. The first, which may hold the store, leaves last."""
    from torch.distributed.elastic.utils.store import synchronize

    assert runtime.own_core is not None
    mine = json.dumps([ranks[options.group_rank] - runtime.own_core, int(os.environ[runtime.VISIBLE_CORES])]).encode()
    seats = synchronize(options.store, mine, options.group_rank, len(ranks), "seat/", options.timeout.total_seconds())
    _seats.update(zip(ranks, (tuple(json.loads(seat)) for seat in seats), strict=True))


def connect(ranks: list[int]) -> None:
    seats = sorted(_seats[rank] for rank in ranks)
    if len(set(seats)) < len(seats):
        raise RuntimeError(
            f"Two ranks claim the same core. One id in {runtime.VISIBLE_CORES} is kept as it is by every rank."
        )
    # The one group that is known to fail on hardware. Other odd groups have not been tried there.
    if [core for _, core in seats] == [1, 2] and seats[0][0] == seats[1][0]:
        raise RuntimeError("The Neuron runtime has no collective algorithm for cores (1,2): no_hier no_mesh.")
