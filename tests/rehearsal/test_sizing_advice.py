"""The search for a change that fits, over a made-up law of memory that its forecast does not know."""

import dataclasses
import random

import pytest

from neuron_hf.errors import UsageError
from neuron_hf.recipes import catalog
from neuron_hf.rehearsal.sizing import advice, results
from neuron_hf.rehearsal.sizing.results import GIB, Trial

CAPACITY = 24 * GIB
DEFAULTS = {"gradient_accumulation_steps": 1, "per_device_eval_batch_size": 1, "gradient_checkpointing": True}
KEYS = ("per_device_train_batch_size", *DEFAULTS)


class Job:
    def __init__(self, *overrides, state, a_row, layer=0.5, an_eval_row=0, name="qwen3-0.6b-sft"):
        self.name, self.overrides = name, ["hardware=1-core", *overrides]
        self.sizes = state, a_row, layer, an_eval_row
        self.tried = []

    def size(self, more=()):
        self.tried.append(more)
        recipe = catalog.resolve(self.name, [*self.overrides, *more])
        settings, place = {key: (DEFAULTS | recipe.arguments)[key] for key in KEYS}, recipe.hardware
        if recipe.trainer == "grpo":
            settings["steps_per_generation"] = recipe.arguments["steps_per_generation"]
        state, a_row, layer, an_eval_row = self.sizes
        training = a_row * settings["per_device_train_batch_size"] * (1 if settings["gradient_checkpointing"] else 10)
        evaluation = an_eval_row * settings["per_device_eval_batch_size"]
        parts = {results.WEIGHTS: state / place.dp_shard / place.tp, results.ACTIVATIONS: max(training, evaluation)}
        parts[results.COLLECTIVES] = layer / place.tp * place.sharded
        phase = "evaluation" if evaluation > training else "training"
        return Trial({part: int(size * GIB) for part, size in parts.items()}, phase, 1, settings, (1, 2, 4, 8))

    def suggestion(self, size=None):
        first = self.size()
        assert first.peak_bytes > CAPACITY
        return advice.suggest(catalog.resolve(self.name, self.overrides), first, CAPACITY, size or self.size)


def test_checkpointing_comes_before_a_smaller_batch():
    found = Job("gradient_checkpointing=false", state=10, a_row=2).suggestion()
    assert found.overrides == ("gradient_checkpointing=true",)


def test_a_smaller_batch_is_made_up_by_accumulation():
    found = Job("per_device_train_batch_size=12", "gradient_accumulation_steps=1", state=10, a_row=3).suggestion()
    assert found.overrides == ("per_device_train_batch_size=4", "gradient_accumulation_steps=3")


def test_a_round_of_generation_keeps_its_size():
    found = Job("steps_per_generation=2", state=10, a_row=3, name="qwen3-0.6b-grpo").suggestion()
    assert set(found.overrides) == {
        "per_device_train_batch_size=4",
        "gradient_accumulation_steps=2",
        "steps_per_generation=4",
    }


def test_a_peak_in_evaluation_changes_only_evaluation():
    found = Job("per_device_eval_batch_size=64", state=10, a_row=1, an_eval_row=0.5).suggestion()
    assert found.overrides == ("per_device_eval_batch_size=2",)


def test_the_same_cores_are_sharded_before_more_are_asked_for():
    assert Job("hardware=4-cores", state=60, a_row=1).suggestion().overrides == ("hardware.dp_shard=4",)


def test_a_layer_too_large_to_gather_gets_tensor_parallelism():
    assert "TP" in Job(state=900, a_row=1, layer=30).suggestion().hardware


def test_a_hopeless_job_gets_no_suggestion_and_few_trials():
    job = Job(state=10, a_row=30)
    assert job.suggestion() is None
    assert len(job.tried) <= 1 + advice.MOST_TRIALS


def test_a_change_that_the_trainer_refuses_is_passed_over():
    job = Job("per_device_train_batch_size=8", state=10, a_row=3)

    def size(more):
        if "per_device_train_batch_size=4" in more:
            raise UsageError("refused")
        return job.size(more)

    assert "per_device_train_batch_size=2" in job.suggestion(size).overrides


@pytest.mark.parametrize("seed", range(6))
def test_a_suggestion_has_been_sized_and_keeps_the_batch_where_it_can(seed):
    draw = random.Random(seed)
    batch, steps = draw.choice([1, 2, 8]), draw.choice([1, 4, 64])
    overrides = (f"per_device_train_batch_size={batch}", f"gradient_accumulation_steps={steps}")
    job = Job(*overrides, state=25 * 200 ** draw.random(), a_row=draw.uniform(0.1, 6), layer=draw.uniform(0, 20))
    found = job.suggestion()
    assert job.tried[-1] == found.overrides
    assert job.size(found.overrides).peak_bytes == found.peak_bytes <= CAPACITY
    place = catalog.resolve(job.name, [*job.overrides, *found.overrides]).hardware
    assert str(place) == found.hardware
    assert found.global_batch == max(batch * steps, place.cores // place.tp)


def advised(search, overrides, law, **splits):
    """`law(recipe)` gives the parts in GiB."""

    def size(more=()):
        recipe = catalog.resolve("qwen3-0.6b-sft", [*overrides, *more])
        settings = {key: (DEFAULTS | recipe.arguments)[key] for key in (*KEYS, "max_length")}
        parts = {part: int(gib * GIB) for part, gib in law(recipe).items()}
        return dataclasses.replace(Trial(parts, "training", 1, settings), **splits)

    assert size().peak_bytes > CAPACITY
    return search(catalog.resolve("qwen3-0.6b-sft", overrides), size(), CAPACITY, size)


def test_one_row_too_long_for_a_core_gets_context_parallelism():
    def law(recipe):
        return {results.WEIGHTS: 1, results.ACTIVATIONS: 80 / recipe.hardware.cp}

    overrides = ["hardware=64-cores-fsdp", "per_device_train_batch_size=1"]
    found = advised(advice.suggest, overrides, law, cp_sizes=(1, 2, 4, 8))
    assert "hardware.cp=4" in found.overrides and found.global_batch == 256


def test_experts_too_large_to_gather_get_expert_parallelism():
    def law(recipe):
        return {results.WEIGHTS: 1, results.COLLECTIVES: 40 / recipe.hardware.ep}

    found = advised(advice.suggest, ["hardware=64-cores-fsdp"], law, ep_sizes=(1, 2, 4))
    assert found.hardware == "trn2.48xlarge, 64 cores: FSDP 64, EP 2"


@pytest.mark.parametrize(("lora", "activations", "helps"), [(True, 4, True), (False, 4, False), (True, 22, False)])
def test_four_bits_are_offered_to_lora_where_they_are_enough(lora, activations, helps):
    def law(recipe):
        return {results.WEIGHTS: 14 if recipe.arguments.get("load_in_4bit") else 50, results.ACTIVATIONS: activations}

    found = advised(advice.quantized, ["hardware=1-core", f"use_peft={lora}"], law)
    assert (found and found.overrides[0]) == ("load_in_4bit=true" if helps else None)


@pytest.mark.parametrize(("state", "power", "length"), [(10, 1, 2048), (10, 2, 8192), (30, 1, None)])
def test_the_longest_length_that_fits_is_named(state, power, length):
    def law(recipe):
        return {results.WEIGHTS: state, results.ACTIVATIONS: 200 * (recipe.arguments["max_length"] / 32768) ** power}

    found = advised(advice.shorter, ["hardware=1-core", "max_length=32768"], law)
    assert (found and found.overrides) == (length and (f"max_length={length}",))
