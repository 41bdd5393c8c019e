"""Attention over packed rows against a softmax under the mask that it stands for."""

import math
import random

import pytest
import torch

from neuron_hf import backend
from neuron_hf.backend.regions import compiled
from neuron_hf.model import noise
from neuron_hf.training.attention import Rows, in_blocks


def random_rows(rng, rows, length, sequences, shares):
    """A row is a few trees: a prefix that all of a tree's sequences see, then each one's own tokens."""
    first, last = torch.zeros(2, rows, length, dtype=torch.int32)
    for row in range(rows):
        cuts = [0, *sorted(rng.sample(range(1, length), sequences - 1)), length]
        for number in range(sequences):
            first[row, cuts[number] : cuts[number + 1]] = last[row, cuts[number] : cuts[number + 1]] = number
        if shares:
            last[row, : rng.randint(0, cuts[1])] = rng.randrange(sequences)
    return first, last


def plainly(rows, window, query, key, value, scaling, softcap=None, s_aux=None, kept=None):
    q, k, v = (x[0].unflatten(1, rows.first.shape).transpose(0, 1).double() for x in (query, key, value))
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    distance, asking = torch.arange(q.size(2))[:, None] - torch.arange(q.size(2)), rows.first[:, None, :, None]
    visible = (rows.first[:, None, None] <= asking) & (asking <= rows.last[:, None, None])
    visible = visible & (distance >= 0) & (distance < (window or math.inf)) if rows.is_causal else visible
    scores = q @ k.mT * scaling
    scores = ((scores / softcap).tanh() * softcap if softcap else scores).masked_fill(~visible, -1e300)
    sink = -1e200 * torch.ones(q.size(1)).double() if s_aux is None else s_aux.double()
    weights = torch.cat([scores, sink[:, None, None].expand(*q.shape[:3], 1)], 3).softmax(3)[..., :-1]
    return ((weights if kept is None else weights * kept) @ v).transpose(1, 2).flatten(0, 1)[None].float()


def operands(rows, heads=4, key_heads=2, size=8, value_size=8):
    sizes = (heads, size), (key_heads, size), (key_heads, value_size)
    return [torch.randn(1, count, rows.first.numel(), width, requires_grad=True) for count, width in sizes]


def assert_same(found, expected, inputs):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)
    pulled = torch.randn_like(expected)
    gradients = (torch.autograd.grad(x, inputs, pulled) for x in (found, expected))
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(60))
def test_values_and_gradients_are_those_of_the_masked_softmax(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(in_blocks, "QUERIES", 200)
    is_causal, hides = rng.random() < 0.8, rng.random() < 0.3
    length = rng.choice([64, 128, 192, 320, 448, 512, 704, 896]) if is_causal else rng.choice([128, 256, 512])
    window = rng.choice([None, None, 1, 2, 24, 128, 200, 1000]) if is_causal else None
    sequences = rng.choice([1, 2, 5])
    first, last = random_rows(rng, rng.randint(1, 2), length, sequences, shares=is_causal and not window)
    last = last.masked_fill(torch.arange(length) % 100 < 40, -1) if hides else last
    rows = Rows(first, last, sequences, is_causal, hides, caps_scores=True)
    heads = rng.choice([(4, 2), (2, 1), (3, 3)])
    inputs = operands(rows, *heads, value_size=rng.choice([4, 8, 20]))
    options = {"scaling": 0.7, "softcap": rng.choice([None, None, 2.0])}
    if rng.random() < 0.4:
        options["s_aux"] = torch.randn(heads[0], requires_grad=True)
    found, expected = rows.attend(window, None, None, *inputs, **options), plainly(rows, window, *inputs, **options)
    assert_same(found, expected, [*inputs, *([options["s_aux"]] if "s_aux" in options else [])])


def test_dropout_is_the_same_in_both_directions():
    rows, seed = Rows(*random_rows(random.Random(0), 1, 64, 2, True), 2), noise.draw_seeds(1)[0]
    inputs = operands(rows)
    kept = in_blocks.Rule(True, None, 1.0, None, 0.25).dropped(torch.ones(1, 4, 64, 64), seed, slice(0, 64))
    assert (kept == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    found = rows.attend(None, seed, None, *inputs, scaling=1.0, dropout=0.25)
    assert_same(found, plainly(rows, None, *inputs, 1.0, kept=kept), inputs)


def on_device(length, window, heads=4, key_heads=2, is_compiled=False, **options):
    """What one call and its backward pass cost."""
    first, last = (x.to("neuron") for x in random_rows(random.Random(0), 1, length, 3, False))
    rows = Rows(first, last, 4, caps_scores=True)
    inputs = [x.detach().to("neuron").requires_grad_() for x in operands(rows, heads, key_heads)]
    options = {name: x.to("neuron") if isinstance(x, torch.Tensor) else x for name, x in options.items()}
    torch.neuron.reset_peak_memory_stats()
    before, resting = backend.counters(), torch.neuron.memory_allocated()
    (compiled(rows.attend) if is_compiled else rows.attend)(window, None, None, *inputs, **options).sum().backward()
    spent = backend.Counters(*(now - then for now, then in zip(backend.counters(), before, strict=True)))
    return spent, torch.neuron.max_memory_allocated() - resting


@pytest.mark.parametrize(("length", "window", "heads"), [(640, None, 4), (1024, 24, 4), (4096, 128, 32)])
def test_every_part_gets_the_flash_kernel(length, window, heads):
    spent, _ = on_device(length, window, heads, is_compiled=heads == 4, s_aux=torch.zeros(heads))
    assert spent.flash_attentions > 2 and (spent.plain_attentions, spent.fallbacks) == (0, 0)


def test_a_window_costs_in_proportion_to_the_window():
    flops = {case: on_device(*case)[0].flops for case in [(4096, 128), (4096, 256), (8192, 128)]}
    assert flops[4096, 256] == pytest.approx(2 * flops[4096, 128], rel=0.05)
    assert flops[8192, 128] == pytest.approx(2 * flops[4096, 128], rel=0.05)


def test_a_soft_cap_takes_memory_in_proportion_to_the_length():
    short, long = (on_device(length, None, heads=2, softcap=5.0)[1] for length in (1024, 4096))
    assert long <= 5 * short


@pytest.mark.parametrize(("rows", "heads", "key_heads", "count"), [(3, 4, 2, 6), (1, 4, 1, 2), (1, 3, 3, 3)])
def test_rows_times_key_heads_is_even_where_it_can_be(rows, heads, key_heads, count, monkeypatch):
    """With an odd count, the flash kernel's backward pass leaves one of the two physical cores idle."""
    seen = []
    monkeypatch.setattr(
        "neuron_hf.training.attention.rows.scaled_dot_product_attention",
        lambda query, key, *_, **__: seen.append(key.size(0) * key.size(1)) or query,
    )
    packed = Rows(*torch.zeros(2, rows, 128, dtype=torch.int32), 1)
    packed.attend(None, None, None, *operands(packed, heads, key_heads))
    assert seen == [count]
