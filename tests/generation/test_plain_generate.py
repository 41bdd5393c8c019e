"""`generate` and `pipeline` as people use them on a trained model, and the calls that go to stock."""

import random
import threading

import peft
import pytest
import torch
import transformers as hf

from neuron_hf import backend
from neuron_hf.generation import engine, engine_for, stepping
from tests.generation.common import batch, cost, on_device, pair, prompts
from tests.support import tiny


@pytest.fixture(scope="module")
def models():
    stock, model = pair()
    model.generate(**batch(prompts(200, 1, 1, 1)), max_new_tokens=1)
    return stock, model


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


def test_device_inputs_get_a_device_answer_and_sizes_within_those_seen_compile_nothing(models):
    stock, model = models
    for lengths in ([3], [170, 20, 9], [64, 65]):
        inputs, outputs = batch(prompts(*lengths)), []
        ids, mask = (tensor.to("neuron") for tensor in inputs.values())
        spent = cost(lambda: outputs.append(model.generate(ids, attention_mask=mask, max_new_tokens=20)))  # noqa: B023
        assert (spent.programs, spent.fallbacks, outputs[0].device.type) == (0, 0, "neuron")
        assert outputs[0].tolist() == stock.generate(**inputs, max_new_tokens=20).tolist()


def test_a_streamer_gets_stocks_calls(models):
    recorders = Recorder(), Recorder()
    for model, recorder in zip(models, recorders, strict=True):
        model.generate(**batch(prompts(5, 9)), max_new_tokens=40, eos_token_id=list(range(5, 12)), streamer=recorder)
    assert recorders[0].calls == recorders[1].calls


def test_text_streams_from_another_thread(models):
    stock, model = models
    tokenizer, inputs = tiny.make_tokenizer(), batch(prompts(5)) | {"max_new_tokens": 20}
    streamer = hf.TextIteratorStreamer(tokenizer, timeout=120)
    thread = threading.Thread(target=model.generate, kwargs=inputs | {"streamer": streamer})
    thread.start()
    assert "".join(streamer) == tokenizer.decode(stock.generate(**inputs)[0])
    thread.join()


@pytest.mark.parametrize("eos", [tiny.EOS, None])
def test_stop_strings_end_rows_as_in_stock_and_end_the_loop(models, eos):
    stock, model = models
    tokenizer, inputs = tiny.make_tokenizer(), batch(prompts(5, 9))
    tokenizer.add_tokens(["abcdef"])  # stock's criterion probes the tokenizer with this word
    free = stock.generate(**inputs, max_new_tokens=30)
    stops = [tokenizer.decode(free[0, 12]), tokenizer.decode(free[1, 29])]
    options = {"max_new_tokens": 200, "stop_strings": stops, "tokenizer": tokenizer, "eos_token_id": eos}
    expected, before = stock.generate(**inputs, **options), engine_for(model).usage.steps
    assert model.generate(**inputs, **options).tolist() == expected.tolist()
    assert 0 < engine_for(model).usage.steps - before <= 32


def test_a_chat_pipeline_uses_the_engine(models, announcements):
    chat = [{"role": "user", "content": "w1 w2 w3"}]
    expected, actual = (
        hf.pipeline("text-generation", model, tokenizer=tiny.make_tokenizer(), device=model.device) for model in models
    )
    before = engine_for(models[1]).usage.tokens
    assert actual(chat, max_new_tokens=9, do_sample=False) == expected(chat, max_new_tokens=9, do_sample=False)
    assert engine_for(models[1]).usage.tokens == before + 9
    assert announcements == []


def test_a_static_cache_under_autocast_generates_in_bf16():
    stock, model = pair()
    inputs = batch(prompts(5, 9)) | {"max_new_tokens": 3, "cache_implementation": "static"}
    with torch.autocast("cpu", torch.bfloat16), torch.autocast("neuron", torch.bfloat16):
        assert model.generate(**inputs).tolist() == stock.generate(**inputs).tolist()


class OnlyEven(hf.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores - 1e4 * (torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device) % 2)


class AtOnce(hf.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": [[token] for token in range(5, 100)]},
        {"logits_processor": [OnlyEven()]},
        {"stopping_criteria": [AtOnce()]},
        {"do_sample": True, "typical_p": 0.5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_stock_applies_other_options_to_the_engines_logits(models, announcements, options):
    stock, model = models
    counts = []
    for lengths in ((9, 4), (3, 70)):
        inputs, outputs = batch(prompts(*lengths)) | {"max_new_tokens": 6} | options, []
        for each in (stock, model):
            torch.manual_seed(0)
            outputs.append(each.generate(**inputs))
        assert outputs[1].device.type == "cpu" and outputs[1].tolist() == outputs[0].tolist()
        counts.append(backend.counters().programs)
    assert counts[0] == counts[1] and not [message for message in announcements if "stock `generate`" in message]


def test_no_slot_that_a_beam_reads_is_overwritten():
    rng = random.Random(0)
    for _ in range(500):
        size = rng.randint(1, 8)
        held = {slot: (rng.randrange(4),) for slot in rng.sample(range(size), rng.randint(0, size))}
        texts = [(rng.randrange(5), rng.randrange(2)) for _ in range(rng.randint(1, size))]
        places, cache = stepping.placed(texts, held, size), dict(held)
        for text, (slot, parent) in zip(texts, places, strict=True):
            assert (parent is None) == (text[:-1] not in held.values())
            cache[slot] = text[:-1] if parent is None else cache[parent]
        assert [cache[slot] for slot, _ in places] == [text[:-1] for text in texts]
        assert len({slot for slot, _ in places}) == len(texts)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"position_ids": torch.arange(0, 27, 3).expand(2, -1)}, "position_ids"),
        ({"attention_mask": torch.tensor([[1] * 9, [1] * 7 + [0] * 2])}, "padded on the left"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_engine_lacks_goes_to_stock_with_one_warning(models, announcements, options, named):
    stock, model = models
    inputs = batch(prompts(9, 9)) | {"max_new_tokens": 3} | options
    for _ in range(2):
        actual = model.generate(**inputs)
    assert actual.device.type == "cpu" and actual.tolist() == stock.generate(**inputs).tolist()
    assert [named in message for message in announcements if "stock `generate`" in message] == [True]


def test_a_cache_of_the_callers_goes_on_where_its_inputs_are(models):
    results = []
    for model in models:
        cache, ids = hf.DynamicCache(), batch(prompts(5))["input_ids"].to(model.device)
        for _ in range(2):
            ids = model.generate(ids, past_key_values=cache, max_new_tokens=3)
            assert cache.layers[0].keys.device.type == ids.device.type == model.device.type
        results.append(ids.tolist())
    assert results[0] == results[1]


def test_scores_come_back_to_the_host(models):
    inputs = batch(prompts(5)) | {"max_new_tokens": 2, "output_scores": True, "return_dict_in_generate": True}
    expected, actual = (model.generate(**inputs) for model in models)
    assert type(actual) is type(expected)
    torch.testing.assert_close((actual.sequences, actual.scores), (expected.sequences, expected.scores))


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return peft.get_peft_model(tiny.make_model(), config)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (prompt_tuned, "prompt tuning"),
        (lambda: tiny.make_model("bloom"), "Bloom"),
    ],
)
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_a_model_that_the_engine_cannot_drive_goes_to_stock(announcements, make, named):
    stock, inputs = make().eval(), batch(prompts(6)) | {"max_new_tokens": 4}
    assert on_device(stock).generate(**inputs).tolist() == stock.generate(**inputs).tolist()
    assert [named in message for message in announcements if "stock `generate`" in message] == [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_ids": torch.tensor([[5, 6, 999]])}, "token id 999"),
        ({"temperature": 0.0, "do_sample": True}, "temperature"),
        ({"max_new_token": 3}, "max_new_token"),
        ({"stop_strings": ["w1"]}, "tokenizer"),
        ({"max_length": 2, "max_new_tokens": None}, "max_length"),
    ],
)
def test_bad_input_is_refused_by_name(models, options, message):
    with pytest.raises(ValueError, match=message):
        models[1].generate(**batch(prompts(3)) | {"max_new_tokens": 2} | options)


def test_a_vast_token_limit_takes_cache_only_as_the_text_grows(monkeypatch):
    monkeypatch.setattr(engine, "_HORIZON", 32)
    stock, model = pair()
    inputs = batch(prompts(90, 3, 70))
    model.generate(**inputs, max_new_tokens=30000, eos_token_id=list(range(100)))
    assert engine_for(model).plan.new_tokens == 128
    options = {"max_new_tokens": 150, "eos_token_id": None}
    assert model.generate(**inputs, **options).tolist() == stock.generate(**inputs, **options).tolist()
    assert engine_for(model).plan.longest_prompt == 256
