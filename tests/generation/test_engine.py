"""What a trainer relies on: no compile after warm-up, few launches and waits, its own log-probs, repeatable draws."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch._dynamo.utils import counters as dynamo

from neuron_hf.generation import engine_for
from neuron_hf.generation.sampler import Sampling
from neuron_hf.generation.scheduler import Request
from tests.generation.common import batch, cost, on_device, pair, prompts
from tests.generation.test_sampler import assert_drawn_from
from tests.support import tiny

LAYERS = 4


def sampling_config(**options):
    return hf.GenerationConfig(
        **{"max_new_tokens": 32, "do_sample": True, "top_k": 0, "disable_compile": True} | options
    )


def prepared(model, config, **plan):
    for job in engine_for(model).prepare(config, **plan):
        job()
    return model


def groups(*lengths, size=4):
    return batch([prompt for prompt in prompts(*lengths) for _ in range(size)])


@pytest.fixture(scope="module")
def policy():
    """An fp32 model that generates in bf16, as under GRPO's defaults."""
    model = on_device(tiny.make_model(layers=LAYERS)).train()
    return prepared(model, sampling_config(), rows=8, longest_prompt=500, dtype=torch.bfloat16, steps=20)


def test_a_round_stays_within_its_budget(policy):
    spent = cost(lambda: policy.generate(**groups(500, 470), generation_config=sampling_config()))
    assert (spent.programs, spent.fallbacks, spent.syncs) == (0, 0, 2)
    assert spent.launches <= 300
    assert spent.transferred_bytes <= 48 * 1024


def test_a_token_costs_three_launches(policy):
    short, long = (
        cost(
            lambda n=n: policy.generate(
                **groups(9), generation_config=sampling_config(max_new_tokens=n), eos_token_id=None
            )
        )
        for n in (16, 32)
    )
    assert long.syncs - short.syncs == 1
    assert long.launches - short.launches <= 16 * 3 + 6  # a burst uploads its tables


def test_new_rows_lengths_weights_and_temperatures_compile_nothing(policy):
    traces = dynamo["stats"]["unique_graphs"]
    policy.load_state_dict(tiny.make_model(layers=LAYERS, seed=1).state_dict())
    for inputs in (groups(1, size=1), groups(5, 9, 140), groups(500, size=3)):
        config = sampling_config(temperature=0.5 + len(inputs["input_ids"]) / 10)
        with torch.inference_mode(len(inputs["input_ids"]) == 3):
            assert cost(lambda: policy.generate(**inputs, generation_config=config)).programs == 0  # noqa: B023
    assert dynamo["stats"]["unique_graphs"] == traces


def test_dynamo_traces_no_more_for_32_layers_than_for_4():
    def traces(layers, width):  # a width of its own keeps a model from finding another's programs
        before = dynamo["stats"]["unique_graphs"]
        model = on_device(tiny.make_model(layers=layers, hidden_size=width))
        prepared(model, sampling_config(), rows=2, longest_prompt=9, dtype=torch.bfloat16)
        return dynamo["stats"]["unique_graphs"] - before

    assert 9 >= traces(4, width=24) >= traces(32, width=16)


def test_a_groups_prompt_is_prefilled_once(policy):
    config = sampling_config(max_new_tokens=1)
    one, eight = (cost(lambda n=n: policy.generate(**groups(300, size=n), generation_config=config)) for n in (1, 8))
    assert one.flops <= eight.flops < 1.01 * one.flops


def test_the_loop_ends_soon_after_the_last_row(policy):
    usage = engine_for(policy).usage
    before = usage.steps
    config = sampling_config(max_new_tokens=400, eos_token_id=list(range(100)))
    assert policy.generate(**groups(5), generation_config=config).shape[1] < 5 + 16
    assert usage.steps - before == 16


def test_the_cache_is_in_the_compute_dtype_and_is_released(policy):
    plan, config = engine_for(policy).plan, policy.config
    cache = 2 * LAYERS * plan.cached_tokens(None) * config.num_key_value_heads * config.head_dim * 2
    gc.collect()
    resting = torch.neuron.memory_allocated()
    during = []
    requests = [Request((5, 6), 1)]
    engine_for(policy).run(requests, Sampling(1.0), after_burst=lambda: during.append(torch.neuron.memory_allocated()))
    cast_weights = 2 * policy.num_parameters()
    assert cache <= during[0] - resting <= 1.05 * (cache + cast_weights)
    assert torch.neuron.memory_allocated() == resting


def test_draws_repeat_under_a_seed_and_differ_between_rows_calls_and_ranks(policy, monkeypatch):
    def draw():
        return policy.generate(**groups(9), generation_config=sampling_config(max_new_tokens=8)).tolist()

    torch.manual_seed(3)
    first, second = draw(), draw()
    torch.manual_seed(3)
    assert draw() == first != second
    assert len(set(map(tuple, first))) == len(first)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    torch.manual_seed(3)
    assert all(row not in first for row in draw())


def test_a_long_prompt_compiles_nothing_and_a_longer_one_is_announced(announcements):
    config = sampling_config(max_new_tokens=4)
    model = on_device(tiny.make_model(layers=1))
    state, weights = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    prepared(model, config, rows=2, longest_prompt=3000, dtype=torch.float32, steps=100)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(torch.equal(weight.cpu(), weights[name].cpu()) for name, weight in model.state_dict().items())
    assert cost(lambda: model.generate(**batch(prompts(5, 140, 3000)), generation_config=config)).programs == 0
    assert announcements == []
    for length in (3100, 4000):
        model.generate(**batch(prompts(length)), generation_config=config)
    assert announcements == ["compiling generation for 2 slots, prompts of 4096 tokens and 128 new ones"]


def test_refilled_and_narrowed_slots_give_stocks_tokens():
    stock, model = pair()
    config = hf.GenerationConfig(max_new_tokens=64, eos_token_id=list(range(5, 10)), repetition_penalty=1.5)
    prepared(model, config, rows=8, longest_prompt=100, dtype=torch.float32, steps=40)
    assert engine_for(model).plan.widths == (4, 8)
    rows = prompts(*range(1, 100, 5))
    inputs, state, outputs = batch(rows + rows[:5]), torch.get_rng_state(), []
    assert cost(lambda: outputs.append(model.generate(**inputs, generation_config=config))).programs == 0
    assert outputs[0].tolist() == stock.generate(**inputs, generation_config=config).tolist()
    usage = engine_for(model).usage
    assert usage.slot_steps < 8 * usage.steps
    assert torch.equal(torch.get_rng_state(), state)


def test_generate_samples_from_stocks_distribution():
    stock, model = pair()
    options = {"temperature": 1.4, "top_k": 60, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.5}
    options |= {"do_sample": True, "max_new_tokens": 1, "suppress_tokens": list(range(50, 80))}
    inputs = batch(prompts(60))
    scores = stock.generate(**inputs, **options, output_scores=True, return_dict_in_generate=True).scores[0][0]
    torch.manual_seed(0)
    assert_drawn_from(model.generate(**inputs, **options, num_return_sequences=1024)[:, -1], scores.softmax(-1))


def sampled_and_scored(stock, model, dtype):
    """The sampler's log-probs, and those that `stock` gives the same tokens."""
    requests = [Request(tuple(prompt), 24) for prompt in prompts(3, 40)]
    torch.manual_seed(0)
    engine_for(model).run(requests, Sampling(temperature=0.7), dtype=dtype, logprobs=True)
    return torch.tensor([request.logprobs for request in requests]), lambda: score(stock, requests)


@torch.no_grad()
def score(stock, requests):
    rows = []
    for request in requests:
        logits = stock(torch.tensor([[*request.prompt, *request.tokens]])).logits[0, len(request.prompt) - 1 : -1]
        rows.append((logits.float() / 0.7).log_softmax(-1).gather(1, torch.tensor(request.tokens)[:, None])[:, 0])
    return torch.stack(rows)


@pytest.mark.parametrize("family", ["granite", "gemma2"])  # the logit scale and the final cap leave greedy output alone
def test_logprobs_are_the_trainers(family):
    sampled, scored = sampled_and_scored(*pair(family), torch.float32)
    torch.testing.assert_close(sampled, scored(), atol=1e-4, rtol=0)


def test_bf16_logprobs_are_as_close_as_stocks():
    sampled, scored = sampled_and_scored(*pair(), torch.bfloat16)
    exact = scored()
    with torch.autocast("cpu", torch.bfloat16):
        stock_error = (scored() - exact).norm()
    assert stock_error / 10 < (sampled - exact).norm() <= 2 * stock_error


def test_a_lora_update_that_a_merge_would_round_away_is_seen():
    """Every base weight is 1, so an update under 2**-9 is lost in bf16; inputs sum to 0, so it is all the signal."""
    base = tiny.make_model().bfloat16()
    torch.nn.init.ones_(base.lm_head.weight)
    base.model.norm = torch.nn.LayerNorm(32, dtype=torch.bfloat16)
    stock = peft.get_peft_model(base, peft.LoraConfig(target_modules=["lm_head"], r=1, lora_alpha=1)).eval()
    head = stock.get_base_model().lm_head
    with torch.no_grad():
        head.lora_A["default"].weight.uniform_(-1, 1).sign_()
        head.lora_B["default"].weight.uniform_(-1, 1).sign_().mul_(2**-9.1)
    assert torch.equal(copy.deepcopy(stock).merge_and_unload().lm_head.weight, head.weight)
    sampled, scored = sampled_and_scored(stock, on_device(stock).get_base_model(), torch.bfloat16)
    with stock.disable_adapter():
        merged = scored()
    assert (sampled - scored()).norm() < 0.3 * (merged - scored()).norm()


def test_prepare_has_no_jobs_for_an_option_that_the_engine_lacks():
    model = on_device(tiny.make_model())
    assert (
        engine_for(model).prepare(sampling_config(guidance_scale=2.0), rows=1, longest_prompt=9, dtype=torch.float32)
        == []
    )


def test_the_engine_leaves_no_mark_on_the_model_and_goes_with_it():
    model = tiny.make_model().to("neuron")
    attributes = [set(vars(part)) for part in (*model.modules(), model.config)]
    model.generate(**batch(prompts(200, 1, 1, 1)), max_new_tokens=1)
    assert engine_for(model) is engine_for(model)
    assert [set(vars(part)) for part in (*model.modules(), model.config)] == attributes
    assert engine_for(copy.deepcopy(model)).plan is None
    assert b"neuron_hf" not in pickle.dumps(model)
    references = weakref.ref(model), weakref.ref(engine_for(model)), weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_diverged_model_is_reported_and_not_sampled_from(policy):
    model = copy.deepcopy(policy)
    model.model.norm.weight.data.fill_(torch.nan)
    engine_for(model).prepare(sampling_config(), rows=8, longest_prompt=500, dtype=torch.bfloat16, steps=20)
    with pytest.raises(RuntimeError, match="diverged"):
        model.generate(**groups(5), generation_config=sampling_config())
