"""In fp32, greedy output equals stock `generate` token for token."""

import peft
import pytest
import torch

from neuron_hf.generation import engine_for
from tests.generation.common import batch, cost, on_device, pair, prompts
from tests.support import processes, releases, tiny
from tests.training.rows.test_models import make_model

# Absolute positions; soft-caps and windows; sinks and experts.
QUICK = {"gpt2", "gemma2", "gpt_oss"}


def assert_same(stock, model, inputs, **options):
    before = engine_for(getattr(model, "get_base_model", lambda: model)()).usage.tokens
    expected, actual = stock.generate(**inputs, **options), model.generate(**inputs, **options)
    assert engine_for(getattr(model, "get_base_model", lambda: model)()).usage.tokens > before
    assert (actual.dtype, actual.device) == (expected.dtype, expected.device)
    assert actual.tolist() == expected.tolist()
    return actual


def check_family(family):
    stock, model = pair(family)
    assert_same(stock, model, batch(prompts(1, 5, 140, 30)), max_new_tokens=40)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in tiny.PACKED]
)
def test_every_family_matches_stock(family):
    check_family(family)


def check_oldest(families):
    for family in families:
        check_family(family)


@pytest.mark.parametrize("families", [["qwen3"], pytest.param(tiny.PACKED, marks=pytest.mark.full)])
def test_the_oldest_transformers_matches_too(families):
    output = processes.call(processes.NEURON | releases.env("1.15.0"), check_oldest, families).output
    assert "warning" not in output


@pytest.fixture(scope="module")
def models():
    stock, model = pair()
    model.generate(**batch(prompts(200, 1, 1, 1)), max_new_tokens=1)  # one plan serves all tests below
    return stock, model


def test_a_row_does_not_depend_on_its_neighbours(models):
    stock, model = models
    short, long = prompts(7, 190)
    alone = assert_same(stock, model, batch([short]), max_new_tokens=20)
    beside = assert_same(stock, model, batch([long, short, long]), max_new_tokens=20)
    assert beside[1, -20:].tolist() == alone[0, -20:].tolist()


def test_a_smaller_batch_follows_a_larger_one(models):
    for rows in (prompts(9, 20, 3, 50), prompts(11, 4, seed=1)):
        assert_same(*models, batch(rows), max_new_tokens=18, cache_implementation="static")


@pytest.mark.parametrize("length", [1, 2, 128, 129, 130])
def test_prompts_at_the_edge_of_a_chunk(models, length):
    assert_same(*models, batch(prompts(length)), max_new_tokens=3)


def test_a_completion_may_fill_the_cache(models):
    plan = engine_for(models[1]).plan
    assert_same(*models, batch(prompts(plan.longest_prompt, 3)), max_new_tokens=plan.new_tokens, eos_token_id=None)
    assert engine_for(models[1]).plan == plan


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", *(pytest.param(x, marks=pytest.mark.full) for x in ("lfm2", "mamba2", "qwen3_next"))]
)
def test_a_hybrid_matches_stock(family):
    stock = make_model(family, initializer_range=0.2)
    model, rows = on_device(stock), prompts(1, 5, 140, 30)
    assert_same(stock, model, batch([*rows, rows[2]]), max_new_tokens=20)
    assert cost(lambda: assert_same(stock, model, batch(prompts(130, 77)), max_new_tokens=9)).programs == 0


def test_embeddings_stand_for_their_tokens(models):
    inputs = batch(prompts(30, 4, 1))
    inputs["inputs_embeds"] = models[0].get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert_same(*models, inputs, max_new_tokens=20)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 45},
        {"max_new_tokens": 50, "eos_token_id": list(range(5, 25))},
        {"max_new_tokens": 50, "eos_token_id": list(range(5, 25)), "pad_token_id": 3},
        {"max_new_tokens": 50, "eos_token_id": list(range(5, 105)), "min_new_tokens": 19},
        {"max_new_tokens": 50, "eos_token_id": list(range(5, 105)), "min_length": 37},
        {"max_new_tokens": 40, "repetition_penalty": 3.0, "suppress_tokens": list(range(100, 150))},
    ],
    ids=lambda options: "+".join(options) or "defaults",
)
@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_lengths_stops_and_penalties(models, options):
    assert_same(*models, batch(prompts(30, 4, 17)), **options)


def test_padding_is_inferred_without_a_mask(models):
    assert_same(*models, {"inputs": batch(prompts(30, 4))["input_ids"]}, max_new_tokens=8)


def test_lora_is_applied_and_can_be_switched_off():
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(tiny.make_model(), lora).eval()
    model = on_device(stock).train()
    model.enable_input_require_grads()
    inputs = batch(prompts(12, 40))
    adapted = assert_same(stock, model, inputs, max_new_tokens=12)
    with stock.disable_adapter(), model.disable_adapter():
        assert not torch.equal(assert_same(stock, model, inputs, max_new_tokens=12), adapted)
    assert model.training


def test_each_row_gets_the_adapter_that_it_names():
    stock = peft.get_peft_model(
        tiny.make_model(layers=1), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    stock.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    model, inputs = on_device(stock.eval()), batch(prompts(12) * 3 + prompts(40))
    names = ["other", "__base__", "default", "other"]
    rows = assert_same(stock, model, inputs, max_new_tokens=12, adapter_names=names).tolist()
    assert len(set(map(tuple, rows))) == 4 and model.active_adapters == ["default"]
    assert cost(lambda: model.generate(**inputs, max_new_tokens=12, adapter_names=names[::-1])).programs == 0


def test_absolute_positions_are_used_to_the_last_and_no_further():
    stock, model = pair("gpt2", max_position_embeddings=40)
    inputs = batch(prompts(30, 3))
    assert_same(stock, model, inputs, max_new_tokens=11, eos_token_id=None)
    assert_same(stock, model, inputs, max_new_tokens=100, eos_token_id=list(range(5, 150)))
    with pytest.raises(ValueError, match="has 40 positions"):
        model.generate(**inputs, max_new_tokens=12, eos_token_id=None)
    with pytest.raises(ValueError, match="has 40 positions"):
        model.generate(**batch(prompts(41)), max_new_tokens=1)
