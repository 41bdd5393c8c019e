"""What discovery finds in a config, and what its self-check refuses."""

import random

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from neuron_hf import backend
from neuron_hf.model import discovery
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.structure import Attention, Logits
from tests.support import tiny


def structure(family, **options):
    config = tiny.make_config(family, **options)
    return discovery.structure_of(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)


@pytest.mark.parametrize(
    ("family", "options", "windows"),
    [
        ("gemma2", {"sliding_window": 4096}, [4096, None]),
        ("mistral", {"sliding_window": 7}, [7, 7]),
        ("llama", {"sliding_window": 7}, [None, None]),  # it ignores the setting
    ],
)
def test_a_window_is_the_one_that_the_model_applies(family, options, windows):
    assert [layer.window for layer in structure(family, **options).attention] == windows


@pytest.mark.parametrize(
    ("family", "logits"),
    [("llama", Logits()), ("gemma2", Logits(1.0, 2.0)), ("granite", Logits(0.5)), ("cohere2", Logits(2.0))],
)
def test_the_scale_and_cap_of_the_logits_are_measured(family, logits):
    assert structure(family).logits == logits


def test_each_layer_has_its_own_sizes():
    assert structure("gemma4_text").attention == (Attention(tiny.WINDOW, 4, 2, 8, 8), Attention(None, 4, 2, 16, 16))
    assert structure("deepseek_v3").attention[0] == Attention(None, 4, 4, 16, 12)


def test_only_a_table_limits_the_positions():
    assert (structure("gpt2").positions, structure("llama").positions) == (4096, None)


def test_it_compiles_nothing_and_draws_nothing():
    before = backend.counters().programs, torch.get_rng_state().tolist(), random.getstate()
    structure("qwen3_moe", layers=3)
    assert (backend.counters().programs, torch.get_rng_state().tolist(), random.getstate()) == before


FAULTS = {
    "layer 0 depends on where a token lies": lambda x: x + 0.01 * x.roll(1, 1),
    "uses the places of its tokens": lambda x: x * (1 + torch.arange(x.size(1)) // 8192)[:, None],
    "depends on its values": lambda x: x if x.max() < 1e9 else -x,
    "noise other than dropout": lambda x: x + 0 * torch.randn_like(x),
}


@pytest.mark.parametrize("named", FAULTS)
def test_a_layer_that_is_not_token_wise_is_refused(named, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: FAULTS[named](forward(self, x)))
    monkeypatch.setattr(discovery, "_found", {})
    with pytest.raises(Unsupported, match=named):
        structure("llama")


def test_a_model_that_ignores_the_given_positions_is_refused(monkeypatch):
    rotary, forward = modeling_llama.LlamaRotaryEmbedding, modeling_llama.LlamaRotaryEmbedding.forward
    monkeypatch.setattr(rotary, "forward", lambda self, x, **_: forward(self, x, torch.arange(x.size(1))[None]))
    monkeypatch.setattr(discovery, "_found", {})
    with pytest.raises(Unsupported, match="depends on where a token lies"):
        structure("llama")
