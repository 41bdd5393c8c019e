"""Models with windows and sinks, on rows far beyond their window."""

import pytest
import torch

from neuron_hf import backend
from tests.support import tiny
from tests.training.test_boundary import log_probs, random_ids, scorer_of


@pytest.mark.full
@pytest.mark.parametrize("family", ["gemma3_text", "mistral", "gpt_oss"])
def test_all_attention_is_flash_and_memory_grows_no_faster_than_the_length(family):
    def peak(length):
        scorer = scorer_of(tiny.make_model(family, sliding_window=128, max_position_embeddings=length).train(), length)
        torch.neuron.reset_peak_memory_stats()
        resting = torch.neuron.memory_allocated()
        log_probs(scorer, random_ids(1, length)).sum().backward()
        return torch.neuron.max_memory_allocated() - resting

    before = backend.counters()
    short, long = peak(4096), peak(32768)
    after = backend.counters()
    print(f"{family}: {short / 2**20:.1f} MiB at 4K, {long / 2**20:.1f} MiB at 32K")
    assert after.flash_attentions > before.flash_attentions and after.plain_attentions == before.plain_attentions
    assert long <= 8 * short
