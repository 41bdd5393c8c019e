"""A compiled graph changes its inputs as eager code does, and without a copy where it can."""

import random

import pytest
import torch
import torch._dynamo

from tests.backend.counting import counted

# Each gets a buffer [2, 64, 8], two row indices and two rows.
WRITES = {
    "index_copy_": lambda b, i, r: b.index_copy_(1, i, r.expand(2, 2, 8)),
    "scatter_": lambda b, i, r: b.scatter_(1, i[None, :, None].expand(2, 2, 8), r.expand(2, 2, 8)),
    "index_put_": lambda b, i, r: b.__setitem__((slice(None), i), r),
    "add_": lambda b, i, r: b.add_(r[0]),
    "addmm_ on a view": lambda b, i, r: b[1].addmm_(r[:, :1].T.expand(64, 2), r),
    "through select": lambda b, i, r: b[1].index_copy_(0, i, r),
    "through two views": lambda b, i, r: b[0, :32].index_add_(0, i, r),
    "through view": lambda b, i, r: b.view(-1, 8).index_copy_(0, i, r),
    "through transpose": lambda b, i, r: b.transpose(0, 1).index_copy_(0, i, r[:, None].expand(2, 2, 8)),
    "slice assignment": lambda b, i, r: b.__setitem__((0, slice(4, 6)), r),
    "twice": lambda b, i, r: (b[0].index_copy_(0, i, r), b[1].index_copy_(0, i, r * 2)),
    "returned": lambda b, i, r: b.mul_(2),
}
HAZARDS = {
    "from itself": lambda b, i, r: b[0].copy_(b[1] + 1),
    "from its other half": lambda b, i, r: b[0].add_(b[1]),
    "shifted": lambda b, i, r: b.copy_(b.roll(1, 1)),
    "old value read later": lambda b, i, r: (lambda new, old: b.copy_(new + old * 0.5))(b + 1, b * 2),
    "explicit scatter": lambda b, i, r: b.copy_(torch.select_scatter(b, b[1] + 1, 0, 0)),
    "split": lambda b, i, r: b.chunk(2, 1)[1].mul_(3),
}


def inputs(device):
    generator = torch.Generator().manual_seed(0)
    tensors = torch.randn(2, 64, 8, generator=generator), torch.tensor([3, 9]), torch.randn(2, 8, generator=generator)
    return [tensor.to(device) for tensor in tensors]


def compare(function):
    """Two calls, since a result that shares the buffer's memory by mistake shows only at the second."""
    torch._dynamo.reset()
    graph = torch.compile(function, backend="neuron", dynamic=False, fullgraph=True)
    on_host, on_device = inputs("cpu"), inputs("neuron")
    expected = [function(*on_host), function(*on_host)]
    first = graph(*on_device)
    with counted() as gained:
        second = graph(*on_device)
    torch.testing.assert_close([first, second, on_device[0]], [*expected, on_host[0]], check_device=False)
    return gained


@pytest.mark.parametrize("name", WRITES)
def test_a_write_takes_no_second_buffer(name):
    def function(buffer, index, rows):
        result = WRITES[name](buffer, index, rows)
        return result if name == "returned" else buffer[:, 3].sum()

    gained, half_a_buffer = compare(function), 64 * 8 * 4
    assert gained.peak_bytes < half_a_buffer / 2
    assert gained.moved_bytes < half_a_buffer / 2 or name in ("add_", "addmm_ on a view", "returned")


def test_any_sequence_of_writes_and_reads_matches_eager():
    rng, steps = random.Random(0), [*WRITES.values(), *HAZARDS.values()]
    for hazard in HAZARDS.values():
        chosen = rng.sample([hazard, *rng.choices(steps, k=2)], 3)

        def function(buffer, index, rows, chosen=chosen):
            seen = [buffer.clone()]
            for step in chosen:
                step(buffer, index, rows)
                seen.append(buffer * 1)
            return seen

        compare(function)


def test_a_value_that_is_stored_and_returned_stays_the_callers():
    def function(buffer, index, rows):
        new = buffer + 1
        buffer.copy_(new)
        return new

    compare(function)
