"""Plans, pages and schedules, against a pretend device whose cache notes whose token lies in each cell."""

import random

import pytest

from neuron_hf.generation.pages import OWN, PROMPTS, Pages
from neuron_hf.generation.plan import BURST, Need, make_plan
from neuron_hf.generation.scheduler import Request, Scheduler

STOP = -1


class Device:
    def __init__(self, plan, windows):
        self.plan, self.pages, self.cells, self.prefills = plan, Pages(plan, windows, False), {}, []

    def load(self, slots):
        pending, size = self.pages.take_pending(), self.plan.prompt_page
        for prompt, slot in pending.prefills:
            self.prefills.append(slots[slot].prompt)
            for window, pages in prompt.pages.items():
                for index, position in enumerate(range(prompt.start(window), prompt.length)):
                    page = self.cells.setdefault((window, PROMPTS, pages[index // size]), {})
                    page[index % size] = slots[slot].prompt[0], position
        for routes in pending.copies:
            moved = {(*kind, b): dict(self.cells.get((*kind, a), {})) for kind, own in routes.items() for a, b in own}
            self.cells |= moved

    def burst(self, slots, steps, level, window):
        """Writes each step's token, and checks what the row sees in its last."""
        plan = self.plan
        page_map = self.pages.page_map(window, [x and x.position for x in slots], level)
        for slot, request in enumerate(slots):
            if request is None:
                continue
            start, *written = page_map.writes[slot]
            for position in range(request.position, request.position + min(steps, request.remaining)):
                page, place = divmod(position - start, plan.own_page)
                self.cells.setdefault((window, OWN, written[page]), {})[place] = request, position
            seen, earliest = [], max(0, position + 1 - (window or position + 1))
            for result in page_map.partials[slot][page_map.partials[slot] >= 0]:
                if result < page_map.prompt_readers.size:
                    pool, page, reader = PROMPTS, result // plan.readers, page_map.prompt_readers.flat[result]
                    first, stop = page_map.prompt_spans[page]
                    stop = min(stop, first + plan.prompt_page)
                else:
                    pool, page = OWN, result - page_map.prompt_readers.size
                    reader, first = page_map.own[page]
                    stop = min(position + 1, first + plan.own_page)
                assert reader == slot
                seen += [self.cells[window, pool, page][x - first] for x in range(max(first, earliest), stop)]
            cached = len(request.prompt) - 1
            assert seen == [(request.prompt[0] if x < cached else request, x) for x in range(earliest, position + 1)]


def simulate(plan, requests, lengths, windows=(None,)):
    """Request r draws its own positions as tokens, and STOP as its `lengths[r]`-th. Returns slot-steps and prefills."""
    device, slot_steps = Device(plan, windows), 0
    scheduler = Scheduler(device.pages, requests, {STOP}, shares=True)
    while scheduler.admit() or scheduler.running:
        device.load(scheduler.slots)
        scheduler.narrow()
        steps, level = scheduler.next_burst()
        device.load(scheduler.slots)
        assert len(scheduler.slots) in plan.widths and level in plan.levels_of(len(scheduler.slots))
        assert steps == BURST or all(request.remaining <= steps for request in scheduler.running)
        for window in windows:
            device.burst(scheduler.slots, steps, level, window)
        scheduler.record([draw(request, steps, lengths) for request in scheduler.slots])
        slot_steps += steps * len(scheduler.slots)
    return slot_steps, device.prefills


def draw(request, steps, lengths):
    if request is None:
        return [0] * steps
    return [STOP if i + 1 == lengths[request] else i for i in range(len(request.tokens), len(request.tokens) + steps)]


def plan_for(rows, prompts, new_tokens, rounds, readers=1, tokens=10**9):
    need = Need(rows, prompts, max(prompts), new_tokens, readers)
    return make_plan(need, rounds, lambda plan: plan.cached_tokens(None) <= tokens)


@pytest.mark.parametrize("seed", range(40))
def test_each_request_sees_its_own_text_and_gets_its_own_tokens(seed):
    rng = random.Random(seed)
    longest, limit = rng.randint(1, 500), rng.randint(1, 300)
    choices = [(i,) * rng.randint(1, longest) for i in range(rng.randint(1, 9))]
    plan = plan_for(rng.randint(1, 20), list(map(len, choices)), limit, rng.choice([1, 30, 10000]), rng.randint(1, 4))
    requests = [Request(rng.choice(choices), limit) for _ in range(rng.randint(1, 30))]
    lengths = {request: rng.randint(1, 2 * limit) for request in requests}
    simulate(plan, requests, lengths, [None, rng.randint(1, 200)])
    for request in requests:
        assert request.tokens == [*range(lengths[request] - 1), STOP][:limit]


def test_a_groups_prompt_is_cached_once():
    requests = [Request((i,) * 100, 16) for _ in range(8) for i in range(4)]
    plan = plan_for(32, [100], 16, 1, readers=8)
    assert len(simulate(plan, requests, dict.fromkeys(requests, 16))[1]) == 4
    assert plan.pools(None)[0] * plan.prompt_page == 4 * 128


@pytest.mark.parametrize("seed", range(10))
def test_four_requests_a_slot_keep_four_fifths_of_the_slot_steps_busy(seed):
    rng = random.Random(seed)
    requests = [Request((i,), 128) for i in range(64)]
    lengths = {request: rng.randint(1, 128) for request in requests}
    assert sum(lengths.values()) / simulate(plan_for(16, [128], 128, 200), requests, lengths)[0] >= 0.8


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_covers_its_run_within_its_memory(seed):
    rng = random.Random(seed)
    rows, new_tokens, tokens, longest = (rng.randint(1, most) for most in (600, 4000, 10**6, 8000))
    plan = plan_for(rows, [longest // 2 + 1, longest], new_tokens, 10 ** rng.randint(0, 4), rng.randint(1, 8), tokens)
    assert plan.longest_prompt >= longest and plan.new_tokens >= new_tokens and plan.prefills[-1] >= longest
    assert len(plan.levels) <= 4 and 1 <= plan.slots <= rows
    assert plan.slots == 1 or plan.cached_tokens(None) <= tokens


def test_a_layer_with_a_window_keeps_little_more_than_that():
    plan = plan_for(8, [8000], 8000, 1)
    assert plan.cached_tokens(512) < 8 * 3 * 512 < plan.cached_tokens(None) / 10


def test_a_longer_run_reads_the_cache_in_finer_steps():
    assert [len(plan_for(8, [100], 1024, rounds).levels) for rounds in (1, 2, 16)] == [2, 3, 4]
