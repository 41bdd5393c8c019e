"""Seeded noise and the sampler. A fault in either gives text that looks fine, so only a comparison can find it."""

from collections.abc import Iterator

import torch
import transformers

from neuron_hf.backend.regions import compiled
from neuron_hf.backend.transfer import download, upload
from neuron_hf.cli.verify.findings import Finding, expect, within
from neuron_hf.cli.verify.probes import REAL_VOCABULARY
from neuron_hf.generation import sampler
from neuron_hf.generation.sampler import Sampling
from neuron_hf.model import noise

NOISE_SHAPE = (1024, 1024)
ROWS, ROUNDS = 32, 16
# Ids that 16 bits or a bf16 cannot hold, and both ends of the vocabulary.
LIKELY = {0: 0.05, 257: 0.1, 65_537: 0.15, 131_073: 0.3, REAL_VOCABULARY - 1: 0.4}
CHI_SQUARE_LIMIT = 33.0  # with 4 degrees of freedom, a right sampler exceeds it once in a million
CUT_OFFS = {
    "top-p": (Sampling(1.0, top_p=0.9), [transformers.TopPLogitsWarper(0.9)]),
    "top-k with min-p": (
        Sampling(1.0, top_k=50, min_p=0.05),
        [transformers.TopKLogitsWarper(50), transformers.MinPLogitsWarper(0.05)],
    ),
}


def seeded_noise() -> Iterator[Finding]:
    (seed,) = noise.draw_seeds(1)
    exact = _noise(seed)
    for way, draw in (("in a graph", compiled(_noise)), ("op by op", _noise)):
        (drawn,) = download([draw(upload(seed))])
        detail = f"{int((drawn != exact).sum()):,} of {drawn.numel():,} differ, {len(drawn.unique()):,} are distinct"
        yield expect(f"{way}, seeded noise is the CPU's, bit for bit", torch.equal(drawn, exact), detail)


def tokens() -> Iterator[Finding]:
    yield from _draws()
    scores = 3 * torch.randn(2, REAL_VOCABULARY)
    for name, (sampling, warpers) in CUT_OFFS.items():
        (weights,) = download([compiled(sampler.weigh)(upload(scores), sampling.controls())])
        exact = transformers.LogitsProcessorList(warpers)(None, scores).softmax(-1)
        distance = (weights / weights.sum(-1, keepdim=True) - exact).abs().sum(-1).max()
        yield within(f"{name} leaves the distribution that Transformers does", float(distance), 1e-3)


def _noise(seed: torch.Tensor) -> torch.Tensor:
    return noise.uniform(seed, NOISE_SHAPE)


def _choose(
    logits: torch.Tensor, controls: sampler.Controls, seeds: torch.Tensor, produced: torch.Tensor
) -> torch.Tensor:
    return sampler.choose(logits, controls, sampler.waits(seeds, produced, REAL_VOCABULARY), produced, None)


def _draws() -> Iterator[Finding]:
    ids, shares = torch.tensor(list(LIKELY)), torch.tensor(list(LIKELY.values()))
    logits = upload(torch.full((REAL_VOCABULARY,), -100.0).index_copy(0, ids, shares.log()).expand(ROWS, -1))
    choose, seeds = compiled(_choose), upload(noise.draw_seeds(ROWS))

    def chosen(sampling: Sampling, step: int) -> torch.Tensor:
        return download([choose(logits, sampling.controls(), seeds, upload(torch.full((ROWS, 1), step)))])[0]

    yield expect("greedy decoding finds the likeliest token", bool((chosen(Sampling(), 0) == ids[-1]).all()))
    drawn = torch.cat([chosen(Sampling(1.0), step) for step in range(ROUNDS)])
    counts, expected = (drawn == ids).sum(0), shares * len(drawn)
    yield expect("no impossible token is drawn", int(counts.sum()) == len(drawn))
    chi_square = float(((counts - expected) ** 2 / expected).sum())
    detail = f"chi-square {chi_square:.1f} over {len(drawn)} draws, limit {CHI_SQUARE_LIMIT:g}"
    yield expect("tokens are drawn as often as they are likely", chi_square <= CHI_SQUARE_LIMIT, detail)
