"""Runs that must end in the same place: resumed, logged less often, or run a second time."""

import dataclasses
import os

import numpy as np
import pytest
import torch
import transformers

from neuron_hf import backend
from neuron_hf.training.passes import Dealer
from tests.matrix.cell import Cell, build, make_rows
from tests.matrix.record import flatten
from tests.support import processes

SHORT = {"max_steps": 4, "save_steps": 2, "eval_strategy": "no"}
DROPOUT = {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.2}
NOISY = {
    "dropout and NEFTune": Cell("SFT", family="gpt2", model=DROPOUT, config=SHORT | {"neftune_noise_alpha": 5}),
    "LoRA dropout and sampling": Cell("GRPO", lora={"lora_dropout": 0.3}, config=SHORT),
}


def trained(cell, **options):
    trainer = build(cell)
    trainer.eval_dataset = None
    trainer.train(**options)
    return trainer


def unbroken_and_resumed(name):
    trainers = [trained(NOISY[name]), trained(NOISY[name], resume_from_checkpoint="out/checkpoint-2")]
    halfway = trained(dataclasses.replace(NOISY[name], config=NOISY[name].config | {"max_steps": 2}))
    return [flatten(trainer.model.parameters()) for trainer in (*trainers, halfway)]


@pytest.mark.parametrize("name", NOISY)
def test_four_steps_equal_two_a_resume_and_two_more(name):
    (unbroken, resumed, halfway), output = processes.call(processes.NEURON, unbroken_and_resumed, name)
    assert "takes the fixed path" in output
    assert "the compiler rejected" not in output
    assert np.array_equal(unbroken, resumed)
    assert not np.array_equal(unbroken, halfway)


def logged_at_two_rates():
    results = []
    for rate in (1, 5):
        trainer = trained(Cell("SFT", lora={}, config={"max_steps": 10, "logging_steps": rate, "eval_strategy": "no"}))
        losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
        results.append((flatten(trainer.model.parameters()), np.reshape(losses, (2, -1)).mean(1)))
    merged = trainer.model.merge_and_unload()
    ids = torch.tensor([[5, 6, 7]], device="neuron")
    return results, merged.generate(ids, max_new_tokens=3, min_new_tokens=3).shape


@pytest.mark.full
def test_the_rate_of_logging_changes_nothing_and_the_adapter_then_merges():
    (often, seldom), generated = processes.call(processes.NEURON, logged_at_two_rates).value
    assert np.array_equal(often[0], seldom[0])
    np.testing.assert_allclose(often[1], seldom[1], rtol=1e-6)
    assert generated == (1, 6)


def whole_job(cache):
    """With a falling learning rate, an evaluation of 2 batches and one of 30, and a final save."""
    os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"] = cache
    cell = Cell("SFT")
    trainer = build(cell)
    trainer.train()
    trainer.save_model()
    programs = backend.counters().programs
    trainer.evaluate(make_rows(cell, 6, seed=1).repeat(20))
    return programs, backend.counters()


@pytest.mark.full
def test_more_evaluation_compiles_nothing_and_nor_does_a_second_run(tmp_path):
    def run():
        return processes.call(processes.NEURON, whole_job, str(tmp_path)).value

    (programs, first), (_, second) = run(), run()
    assert programs == first.programs
    assert (first.disk_hits, second.disk_hits) == (0, second.programs)


class StopAtOnce(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        raise KeyboardInterrupt(backend.counters(), flatten(model.parameters()), gradients, torch.get_rng_state())


def warm_up_only():
    cell = Cell(
        "SFT", family="gpt2", model=DROPOUT, config={"max_steps": -1, "eval_strategy": "no", "disable_tqdm": False}
    )
    rows = make_rows(cell, 100, seed=0).repeat(100)
    trainer = build(
        dataclasses.replace(cell, customise=lambda given: given.update(train_dataset=rows, eval_dataset=None))
    )
    trainer.add_callback(StopAtOnce)
    calls, passes = [], Dealer.passes
    Dealer.passes = lambda *args: calls.append(1) or passes(*args)
    before = flatten(trainer.model.parameters()), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt) as stop:
        trainer.train()
    counters, weights, gradients, rng = stop.value.args
    untouched = np.array_equal(weights, before[0]) and torch.equal(rng, before[1]) and not gradients
    return len(calls), len(trainer._neuron_boundary.training.batches.shapes), counters.graphs, untouched


def test_warm_up_is_one_call_a_shape_however_long_the_run_and_leaves_no_trace():
    (passes, shapes, graphs, untouched), output = processes.call(processes.NEURON, warm_up_only)
    assert passes == shapes + 1  # and the largest batch
    assert graphs >= 2 * shapes
    assert untouched
    assert "compiling: 100%" in output
