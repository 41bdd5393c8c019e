"""The sampler against Transformers' own processors. It is a tensor function, so it runs here on the CPU."""

import math

import pytest
import torch
import transformers as hf

from neuron_hf.generation import sampler
from neuron_hf.generation.sampler import Controls
from neuron_hf.model import noise


def controls(temperature=1.0, top_k=None, top_p=None, min_p=None, repetition_penalty=None):
    numbers = (None if x is None else torch.tensor([x]) for x in (temperature, top_p, min_p, repetition_penalty))
    return Controls(next(numbers), top_k, *numbers, None, None, None)


def stock_probabilities(logits, history, temperature=1.0, top_k=None, top_p=None, min_p=None, repetition_penalty=None):
    steps = [
        (hf.RepetitionPenaltyLogitsProcessor, repetition_penalty),
        (hf.TemperatureLogitsWarper, temperature),
        (hf.TopKLogitsWarper, top_k),
        (hf.TopPLogitsWarper, top_p),
        (hf.MinPLogitsWarper, min_p),
    ]
    processors = hf.LogitsProcessorList(processor(value) for processor, value in steps if value is not None)
    return processors(history, logits).softmax(-1)


def assert_drawn_from(tokens, probabilities):
    """Pearson's test at a level of 1e-4, with the rare tokens pooled."""
    counts = tokens.flatten().long().bincount(minlength=len(probabilities)).double()
    expected = probabilities.double() * counts.sum()
    assert not counts[expected == 0].any()
    common, rare = expected >= 10, (expected > 0) & (expected < 10)
    cells = list(zip(counts[common], expected[common], strict=True))
    cells += [(counts[rare].sum(), expected[rare].sum())] if rare.any() else []
    statistic = sum((count - mean) ** 2 / mean for count, mean in cells)
    assert torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2).double(), statistic / 2) > 1e-4


CUTS = [
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 17000},
    {"top_k": 10**6},
    {"top_p": 0.0},
    {"top_p": 0.3},
    {"top_p": 0.95},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"top_k": 20, "top_p": 0.8},
    {"top_k": 50, "top_p": 0.999},
    {"top_k": 17000, "top_p": 0.9, "min_p": 0.001},
]


@pytest.mark.parametrize("options", CUTS, ids=str)
@pytest.mark.parametrize("rounding", ["fp32", "bf16", "whole"])  # the last two are full of ties
def test_cut_offs_keep_what_stock_keeps(options, rounding):
    torch.manual_seed(0)
    logits = torch.randn(6, 20000) * torch.tensor([0.1, 0.5, 1, 2, 3, 4])[:, None]
    logits = {"fp32": logits, "bf16": logits.bfloat16().float(), "whole": logits.round()}[rounding]
    logits[:, ::97] = -math.inf
    weights = sampler.weigh(logits, controls(**options))
    actual, expected = weights / weights.sum(-1, keepdim=True), stock_probabilities(logits, None, **options)
    # Which of several equal tokens stock keeps is up to its sort. Rounding may move its edge by one token.
    assert ((actual > 0).sum(-1) - (expected > 0).sum(-1)).abs().max() <= ("top_p" in options)
    assert (actual.sort().values - expected.sort().values).abs().sum(-1).max() < 5e-4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 1.7},
        {"top_k": 30},
        {"top_p": 0.7},
        {"min_p": 0.03},
        {"repetition_penalty": 1.8},
        {"temperature": 1.3, "top_k": 100, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_draws_follow_stocks_distribution(options):
    torch.manual_seed(1)
    rows, steps, vocabulary = 100, 60, 700  # three blocks, the last one partly filled
    logits = torch.randn(1, vocabulary) * 2
    history = logits.topk(12).indices[:, ::2]
    seen = torch.zeros(1, vocabulary, dtype=torch.bool).scatter(1, history, True)
    seeds = noise.draw_seeds(rows).repeat_interleave(steps, dim=0)
    produced = torch.arange(steps, dtype=torch.int32).repeat(rows)[:, None]
    tokens = sampler.choose(
        logits.expand(rows * steps, -1), controls(**options), sampler.waits(seeds, produced, vocabulary), produced, seen
    )
    assert_drawn_from(tokens, stock_probabilities(logits, history, **options)[0])
    with pytest.raises(AssertionError):  # the test has the power to see a temperature that is 15% off
        warmer = options | {"temperature": options.get("temperature", 1.0) * 1.15}
        assert_drawn_from(tokens, stock_probabilities(logits, history, **warmer)[0])


def test_successive_draws_of_a_row_are_independent():
    torch.manual_seed(2)
    logits = torch.randn(1, 8)
    seeds = noise.draw_seeds(5000)
    first, second = (
        sampler.choose(logits.expand(5000, -1), controls(), sampler.waits(seeds, step, 8), step, None)
        for step in (torch.full_like(seeds[:, :1], step) for step in (3, 4))
    )
    single = logits[0].softmax(-1)
    assert_drawn_from(first * 8 + second, torch.outer(single, single).flatten())
