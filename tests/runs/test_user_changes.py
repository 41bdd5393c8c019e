"""What scripts do to their models and data, through the public interface alone. `tests.search` draws many more."""

import copy
import itertools
import random
import threading
import traceback

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers

from tests.matrix import parity, record
from tests.matrix.cell import Cell, build, make_rows
from tests.support import processes, tiny

SHORT = {"max_steps": 3, "eval_strategy": "no", "save_strategy": "no", "optim": "sgd", "learning_rate": 0.05}
PROMPT = torch.tensor([[5, 6, 7, 8]])


def cell_of(kind="SFT", config=None, layers=1, family="qwen3", lora=None, **arguments):
    return Cell(
        kind,
        family=family,
        config=SHORT | (config or {}),
        model={"num_hidden_layers": layers},
        lora=lora,
        customise=lambda given: given.update(arguments),
    )


def on_both(function, *args):
    ours, output = processes.call(processes.NEURON, function, *args)
    return ours, processes.call(processes.CPU, function, *args).value, output


def assert_matches(ours, stock):
    errors = parity.errors_against(ours, stock)
    assert all(error <= parity.FP32_LIMITS[name] for name, error in errors.items()), errors


def at(event, action):
    """A callback that calls `action(model, state)`."""
    method = {event: lambda self, args, state, control, model, **_: action(model, state) and None}
    return type("Callback", (transformers.TrainerCallback,), method)()


def with_a_hook_in_the_second_step(kind):
    shapes, handles = [], []

    def mix_rows(module, inputs, output):
        shapes.append(tuple(output.shape))
        return output + output.mean(1, keepdim=True)

    def toggle(model, state):
        if state.global_step == 1:
            handles.append(model.model.layers[0].mlp.register_forward_hook(mix_rows))
        elif handles:
            handles.pop().remove()

    cell = cell_of(kind, {"gradient_checkpointing": False}, callbacks=[at("on_step_begin", toggle)])
    return record.run(cell), [shape for shape in shapes if kind == "SFT"]


@pytest.mark.parametrize("kind", ["SFT", pytest.param("Distillation", marks=pytest.mark.full)])
def test_the_model_is_inspected_again_between_steps(kind):
    (ours, our_shapes), (stock, shapes), output = on_both(with_a_hook_in_the_second_step, kind)
    assert_matches(ours, stock)
    assert our_shapes == shapes
    assert "takes the fixed path" in output and "has the forward hook `mix_rows`" in output


def with_an_embedding_that_has_no_weight():
    class Factored(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.narrow, self.widen = torch.nn.Embedding(tiny.VOCABULARY, 8), torch.nn.Linear(8, 32)

        def forward(self, ids):
            return self.widen(self.narrow(ids))

    def customise(arguments):
        del arguments["args"].model_init_kwargs["dtype"]
        arguments["model"] = tiny.make_model(layers=1)
        arguments["model"].set_input_embeddings(Factored())

    return record.run(Cell("SFT", config=SHORT, customise=customise))


def test_an_embedding_without_a_weight_trains():
    assert_matches(*on_both(with_an_embedding_that_has_no_weight)[:2])


def widths_that_metrics_see():
    def widths(prediction):
        return {"logits": prediction.predictions.shape[1], "labels": prediction.label_ids.shape[1]}

    metrics = build(cell_of(compute_metrics=widths)).evaluate()
    return metrics["eval_logits"], metrics["eval_labels"]


def test_metrics_get_the_widths_that_they_would_on_a_gpu():
    ours, stock, _ = on_both(widths_that_metrics_see)
    assert ours == stock and stock[0] % 128


def what_hooks_and_data_see(label_smoothing):
    """The smoothing takes the run off the fixed path."""
    calls, own_generator, numbers = {"gradient": 0, "accumulated": 0}, random.Random(0), itertools.count()

    def read_once():
        while (number := next(numbers)) < 500:
            words = [tiny.WORDS[number % 100], *random.sample(tiny.WORDS, 3), *own_generator.sample(tiny.WORDS, 3)]
            yield {"text": " ".join(words[: 4 + np.random.randint(4)])}

    def count(name):
        return lambda _: calls.update({name: calls[name] + 1})

    stream = datasets.IterableDataset.from_generator(read_once)
    config = {"max_length": 16, "label_smoothing_factor": label_smoothing}
    trainer = build(cell_of(config=config, train_dataset=stream, eval_dataset=None))
    trainer.model.lm_head.weight.register_hook(count("gradient"))
    trainer.model.lm_head.weight.register_post_accumulate_grad_hook(count("accumulated"))
    trainer.train()
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    return losses, calls, next(numbers), random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1], ids=["fixed", "own loss"])
def test_planning_and_warm_up_leave_no_trace(label_smoothing):
    (losses, *ours), (expected, *stock), _ = on_both(what_hooks_and_data_see, label_smoothing)
    assert ours == stock
    assert losses == pytest.approx(expected, rel=1e-4)


def gradients_with_noise(checkpointing, reentrant=False):
    class Jitter(torch.nn.Module):
        def forward(self, hidden):
            return hidden * torch.rand_like(hidden) * torch.rand(()).item()

    config = {"gradient_checkpointing": checkpointing, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    trainer = build(cell_of(config=config | {"max_steps": 2}, layers=2))
    for layer in trainer.model.model.layers:
        layer.mlp.act_fn = Jitter()
    trainer.train()
    return record.flatten(trainer.model.parameters())


def test_any_randomness_is_replayed_under_checkpointing():
    plain, *checkpointed = (
        processes.call(processes.NEURON, gradients_with_noise, *options).value
        for options in ([False], [True], [True, True])
    )
    for weights in checkpointed:
        np.testing.assert_allclose(weights, plain, atol=1e-6)


def tokens_of_a_copy(kind):
    """A copy that is made during training, as for a moving average, and then gets other weights."""
    found, other = [], tiny.make_model(layers=1, seed=5).eval()
    options = [{"max_new_tokens": 4}, {"max_new_tokens": 4, "num_beams": 2}]

    def generate(model, state):
        average = copy.deepcopy(model).eval()
        average.load_state_dict(other.state_dict())
        found.extend(average.generate(PROMPT.to(model.device), **each).tolist() for each in options)

    build(cell_of(kind, {"max_steps": 1}, callbacks=[at("on_step_end", generate)])).train()
    return found, [other.generate(PROMPT, **each).tolist() for each in options]


def test_a_deep_copy_generates_with_its_own_weights():
    found, expected = processes.call(processes.NEURON, tokens_of_a_copy, "SFT").value
    assert found == expected


def logits_from_a_cache():
    found = []

    @torch.no_grad()
    def decode(model, state):
        mask = torch.ones(1, 5, dtype=torch.long)
        passed_in = transformers.DynamicCache(config=model.config)
        model.eval()(input_ids=PROMPT, attention_mask=mask[:, :4], past_key_values=passed_in, use_cache=True)
        returned = model(input_ids=PROMPT, attention_mask=mask[:, :4], use_cache=True).past_key_values
        for cache in (passed_in, returned):
            length = cache.get_seq_length()
            logits = model(input_ids=PROMPT[:, :1], attention_mask=mask, past_key_values=cache).logits
            found.extend([length, logits.sum().item()])

    build(cell_of(config={"max_steps": 1}, callbacks=[at("on_step_end", decode)])).train()
    return found


def test_no_padding_enters_a_cache():
    ours, stock, _ = on_both(logits_from_a_cache)
    assert ours == pytest.approx(stock, rel=1e-4)


def losses_beside_a_generating_thread(generates, config=None):
    trainer = build(cell_of(config={"max_steps": 12} | (config or {}), layers=2))
    model, tokenizer = trainer.model, tiny.make_tokenizer()
    has_begun, has_ended, texts, errors, implementations = threading.Event(), threading.Event(), [], [], set()

    def generate():
        try:
            has_begun.wait()
            while not has_ended.is_set():
                streamer = transformers.TextIteratorStreamer(tokenizer)
                model.generate(PROMPT.to(model.device), max_new_tokens=4, min_new_tokens=4, streamer=streamer)
                texts.append("".join(streamer))
                implementations.add(model.config._attn_implementation)
        except Exception:
            errors.append(traceback.format_exc())

    thread = threading.Thread(target=generate if generates else None)
    trainer.add_callback(at("on_train_begin", lambda *_: has_begun.set()))
    thread.start()
    try:
        trainer.train()
    finally:
        has_begun.set(), has_ended.set(), thread.join()
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    return losses, len(texts), errors, implementations | {model.config._attn_implementation}


@pytest.mark.parametrize(
    ("runs", "config"),
    [
        (1, {}),
        pytest.param(1, {"label_smoothing_factor": 0.1}, marks=pytest.mark.full),
        pytest.param(20, {}, marks=pytest.mark.full),
    ],
    ids=["fixed", "own loss", "twenty runs"],
)
@pytest.mark.full
def test_a_thread_can_generate_during_training(runs, config):
    alone = processes.call(processes.NEURON, losses_beside_a_generating_thread, False, config).value[0]
    for _ in range(runs):
        losses, texts, *rest = processes.call(processes.NEURON, losses_beside_a_generating_thread, True, config).value
        assert (losses, *rest) == (alone, [], {"sdpa"})
        assert texts > 0


def rewards_of_a_judge_on_the_device():
    def judged(completion_ids, **_):
        lengths = torch.tensor([[float(sum(ids))] for ids in completion_ids], device=trainer.accelerator.device)
        return judge(lengths / 500)[:, 0].tolist()

    trainer = build(cell_of("GRPO", {"max_steps": 1}, reward_funcs=judged))
    judge = torch.nn.Linear(1, 1).to(trainer.accelerator.device)
    record.give_completions(trainer)
    trainer.train()
    return trainer.state.log_history[0]["reward"]


def test_a_reward_function_is_told_the_real_device():
    ours, stock, _ = on_both(rewards_of_a_judge_on_the_device)
    assert ours == pytest.approx(stock, rel=1e-4)


def token_counts(family):
    """The experts' balancing loss counts the padding that a script asks for, as stock's does."""
    config = {"packing": True, "max_length": 100, "include_num_input_tokens_seen": "all", "max_steps": 2}
    config |= {"pad_to_multiple_of": 48} if family == "qwen3_moe" else {}
    return record.run(cell_of(config=config, family=family, train_dataset=make_rows(Cell("SFT"), 20, seed=0)))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"], ids=["auto", "a given multiple"])
def test_counters_see_the_widths_that_they_would_on_a_gpu(family):
    ours, stock, _ = on_both(token_counts, family)
    assert_matches(ours, stock)
    counted = [[(log.get("total_flos"), log.get("num_input_tokens_seen")) for log in run.logs] for run in (ours, stock)]
    assert counted[0] == counted[1] and any(flops for flops, _ in counted[0])


ADAPTERS = {
    "repeated layers": peft.LoraConfig(target_modules=["q_proj"], layer_replication=[(0, 1), (0, 1)]),
    "IA3": peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "VeRA": peft.VeraConfig(target_modules=["q_proj"], r=4),
    "LoHa": peft.LoHaConfig(target_modules=["q_proj"], r=4, init_weights=False),
    "LN tuning": peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "trainable tokens": peft.TrainableTokensConfig(target_modules=["embed_tokens"], token_indices=list(range(5, 99))),
}


def with_adapter(name):
    return record.run(cell_of(config={"max_steps": 2}, family="llama", peft_config=ADAPTERS[name]))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "repeated layers" else pytest.mark.full) for name in ADAPTERS]
)
def test_adapters_that_pass_the_inspection_match_stock_when_packed(name):
    ours, stock, output = on_both(with_adapter, name)
    assert_matches(ours, stock)
    assert "takes the fixed path" in output
