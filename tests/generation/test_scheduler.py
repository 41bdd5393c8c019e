"""Plans and schedules, against a pretend device that knows only which request's cache each row holds."""

import itertools
import random

import pytest

from neuron_hf.generation.plan import TILE, make_plan
from neuron_hf.generation.scheduler import BURST, Request, Scheduler

STOP = -1


def simulate(plan, requests, lengths):
    """Request r draws its own positions as tokens, and STOP as its `lengths[r]`-th. Returns slot-steps and loads."""
    scheduler, rows, loads, slot_steps = Scheduler(plan, requests, {STOP}), {}, [], 0
    while True:
        for slot, request in scheduler.admit():
            rows[slot] = request
            loads.append(request.prompt)
        if not scheduler.running:
            return slot_steps, loads
        for source, target in scheduler.narrow():
            rows[target] = rows[source]
        contexts = scheduler.contexts()
        assert len(scheduler.slots) in plan.widths and set(contexts) <= set(plan.contexts)
        assert len(contexts) == BURST or all(request.remaining <= len(contexts) for request in scheduler.running)
        for slot, request in enumerate(scheduler.slots):
            if request:
                assert rows[slot] is request
                assert all(request.position + i < size for i, size in enumerate(contexts[: request.remaining]))
        scheduler.record([draw(request, len(contexts), lengths) for request in scheduler.slots])
        slot_steps += len(contexts) * len(scheduler.slots)


def draw(request, steps, lengths):
    if request is None:
        return [0] * steps
    return [STOP if i + 1 == lengths[request] else i for i in range(len(request.tokens), len(request.tokens) + steps)]


@pytest.mark.parametrize("seed", range(40))
def test_each_request_gets_its_own_tokens_and_each_prompt_one_prefill(seed):
    rng = random.Random(seed)
    longest, limit = rng.randint(1, 900), rng.randint(1, 200)
    rounds = rng.choice([1, 30, 10000])
    plan = make_plan(
        rows=rng.randint(1, 20), length=longest + limit, new_tokens=limit, rounds=rounds, cache_tokens=10**6
    )
    choices = [(i,) * rng.randint(1, longest) for i in range(rng.randint(1, 9))]
    requests = [Request(rng.choice(choices), limit) for _ in range(rng.randint(1, 50))]
    lengths = {request: rng.randint(1, 2 * limit) for request in requests}
    _, loads = simulate(plan, requests, lengths)
    for request in requests:
        assert request.tokens == [*range(lengths[request] - 1), STOP][:limit]
    assert len(list(itertools.groupby(loads))) == len({request.prompt for request in requests})


@pytest.mark.parametrize("seed", range(10))
def test_four_requests_a_slot_keep_four_fifths_of_the_slot_steps_busy(seed):
    rng = random.Random(seed)
    plan = make_plan(rows=16, length=256, new_tokens=128, rounds=200, cache_tokens=10**6)
    requests = [Request((i,), 128) for i in range(64)]
    lengths = {request: rng.randint(1, 128) for request in requests}
    assert sum(lengths.values()) / simulate(plan, requests, lengths)[0] >= 0.8


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_covers_its_run_within_its_memory(seed):
    rng = random.Random(seed)
    rows, new_tokens, cache_tokens = rng.randint(1, 600), rng.randint(1, 4000), rng.randint(1, 10**6)
    length = new_tokens + rng.randint(1, 8000)
    plan = make_plan(
        rows=rows, length=length, new_tokens=new_tokens, rounds=10 ** rng.randint(0, 4), cache_tokens=cache_tokens
    )
    assert length <= plan.capacity < length + TILE
    assert len(plan.contexts) <= 4 and all(context % TILE == 0 for context in plan.contexts)
    assert 1 <= plan.slots <= rows
    assert plan.slots == 1 or (plan.slots + 1) * plan.capacity <= cache_tokens


def test_a_longer_run_gets_more_contexts():
    plans = [make_plan(rows=8, length=2000, new_tokens=32, rounds=n, cache_tokens=10**6) for n in (1, 20, 100, 1000)]
    assert [len(plan.contexts) for plan in plans] == [1, 2, 3, 4]
