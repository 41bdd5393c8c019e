"""Scripts that work on a GPU and do something that the plan or the boundary might not expect."""

import itertools

import datasets
import pytest
import torch
import transformers

from neuron_hf.trainer_patches.trainer.fixed import planning
from neuron_hf.training.passes import Dealer
from tests.matrix.cell import Cell, build, make_rows
from tests.support import processes

SHORT = {"max_steps": 2, "eval_strategy": "no", "save_strategy": "no"}
ONE_LAYER = {"num_hidden_layers": 1}


def trainer_of(kind, config=None, **arguments):
    return build(
        Cell(kind, config=SHORT | (config or {}), model=ONE_LAYER, customise=lambda given: given.update(arguments))
    )


class ScoresItsLoader(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, train_dataloader, **_):
        batch = next(iter(train_dataloader))
        with torch.no_grad():
            on_device = model(**{name: value.to(args.device) for name, value in batch.items()})
            self.losses = model(**batch).loss.item(), on_device.loss.item()


def callback_then_two_evaluation_sets():
    callback = ScoresItsLoader()
    trainer = trainer_of("SFT", callbacks=[callback])
    trainer.train()
    short = make_rows(Cell("SFT"), 4, seed=2).map(lambda row: {name: text[:9] for name, text in row.items()})
    return callback.losses, trainer.evaluate({"short": short, "long": make_rows(Cell("SFT"), 20, seed=3)})


def test_a_callback_can_run_its_loader_and_any_data_can_be_evaluated():
    ((from_host, from_device), metrics), output = processes.call(processes.NEURON, callback_then_two_evaluation_sets)
    assert from_host == pytest.approx(from_device, rel=1e-5)
    assert metrics["eval_short_loss"] != metrics["eval_long_loss"]
    assert "beyond the plan" not in output


def with_room_for(slots, config, **arguments):
    def passes(*args, original=Dealer.passes):
        found = original(*args)
        if sum(each.shape.tokens for each in found) > slots:
            raise torch.OutOfMemoryError("Neuron out of memory.")
        return found

    trainer, Dealer.passes = trainer_of("SFT", config, **arguments), passes
    return trainer.train().global_step, trainer.state.train_batch_size


def streamed_with_room_for(slots):
    return with_room_for(
        slots, {"max_length": 4096}, train_dataset=make_rows(Cell("SFT", data="streaming"), 14, seed=0)
    )


def test_a_worst_batch_that_does_not_fit_is_a_warning():
    result, output = processes.call(processes.NEURON, streamed_with_room_for, 12288)
    assert result == (2, 4)
    assert "of 16384 tokens, does not fit in memory" in output


def test_auto_find_batch_size_plans_again():
    steps, batch_size = processes.call(processes.NEURON, with_room_for, 384, {"auto_find_batch_size": True}).value
    assert steps == 2
    assert batch_size < 4


def plans():
    def of(trainer):
        trainer.state.max_steps = 2
        return planning.for_run(trainer)[0]

    def longest_row(config, **arguments):
        return of(trainer_of("GRPO", config, **arguments)).batches.shapes[-1].length

    made_on_the_fly = datasets.Dataset.from_dict({"question": ["w1 " * 200] * 4})
    made_on_the_fly = made_on_the_fly.with_transform(lambda rows: {"prompt": rows["question"]})
    numbers = itertools.count()

    def one_shot():
        while True:
            yield {"text": f"w{next(numbers) % 100}"}

    streamed = trainer_of("SFT", train_dataset=datasets.IterableDataset.from_generator(one_shot), eval_dataset=None)
    before = next(numbers)
    of(streamed)
    return {
        "no limit": longest_row({"max_completion_length": None}),
        "overruled limit": longest_row({"generation_kwargs": {"max_new_tokens": 1200}}),
        "transform": longest_row({}, train_dataset=made_on_the_fly),
        "rows taken from a one-shot stream": next(numbers) - before - 1,
    }


def test_planning_reads_lengths_from_where_they_really_come():
    found = processes.call(processes.NEURON, plans).value
    assert found["no limit"] > 256 and found["overruled limit"] > 1200 and found["transform"] > 200
    assert found["rows taken from a one-shot stream"] == 0
