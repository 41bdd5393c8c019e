"""The whole question: the data, the run's time and cost, the unreached part of a script, and what to do next."""

import dataclasses
import runpy
import time
from pathlib import Path

import pytest
import trl
from datasets import Dataset

from neuron_hf.errors import UsageError
from neuron_hf.recipes import layout
from neuron_hf.rehearsal import estimates, next_command, progress, survey, unreached, wording
from neuron_hf.rehearsal.jobs import Job
from neuron_hf.rehearsal.sizing import Sizing, Suggestion, timing, worker
from neuron_hf.shapes import cost_model
from tests.rehearsal.test_rehearse import rehearsed
from tests.support import processes, tiny

RUN = estimates.Run("trn2.3xlarge", 4, 1600, True, {"trn2": (1, 4), "trn3": (0.5, 2)}, (200, 800), 30 * 2**30)
SIZED = Sizing("job", "1 core", 1, 1, 2, 1, "training", {"weights": 1}, ())
LOAD = timing.Load(cost_model.Work(7e9, 32 * 4096, 32), 5 * 10**8, 0, 0, 3, 1, 2048, 0, 0, 1, 1, (60, 300))


def test_each_instance_has_its_steps_time_and_cost():
    found = {one["instance"]: one for one in estimates.of(RUN, estimates.read_prices(["2", "ml.trn2.48xlarge=$36"]))}
    own, large, trn3 = found["trn2.3xlarge"], found["trn2.48xlarge"], found["trn3"]
    assert (own["steps"], own["run_seconds"], own["cost"], own["fits"]) == (1600, (1800, 7200), (1, 4), False)
    assert (large["cores"], large["steps"], large["cost"]) == (64, 100, (3, 12))
    assert (trn3["run_seconds"], trn3["cost"], trn3["fits"]) == ((1000, 4000), None, True)
    assert {one["steps"] for one in estimates.of(RUN._replace(by_epochs=False), {})} == {1600}


def test_each_node_is_paid_for_and_no_price_is_made_up():
    run = RUN._replace(instance="trn2.48xlarge", cores=128)
    first, *others = estimates.of(run, {"": 2})
    assert (first["nodes"], first["cost"]) == (2, (2, 8)) and "trn2.3xlarge" not in [x["instance"] for x in others]
    said = "\n".join(wording.estimate_lines(estimates.of(run, {})))
    assert "modelled" in said and "--price" in said and "cost" not in said.splitlines()[2]


def test_the_time_from_shapes_follows_the_data():
    def run(data, **arguments):
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
        return timing.run_of(LOAD, layout.lay_out(cores_per_node=4), settings, arguments, 3200, data, 0)

    short = {"tokens_a_row": 512, "context": 512, "effect": "cut"}
    full, quarter, packed = run(None), run(short, num_train_epochs=2), run(short, packing=True, num_train_epochs=1)
    assert (full.steps, quarter.steps, packed.steps, run(None, max_steps=7).steps) == (300, 200, 25, 7)
    least = 8 * 2048 * 6 * 7e9 / cost_model.CHIPS["trn2"].bf16_flops
    assert least < full.step_seconds["trn2"][0] < 4 * least
    assert 3 < full.step_seconds["trn2"][0] / quarter.step_seconds["trn2"][0] < 4.5


def chat(text):
    return [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": text}]


@pytest.mark.parametrize(
    "make",
    [
        lambda text: {"text": text},
        lambda text: {"messages": chat(text)},
        lambda text: {"prompt": "w1 w2", "completion": text},
        lambda text: {"prompt": chat(text)[:1], "completion": chat(text)[1:]},
    ],
    ids=["text", "chat", "completion", "chat completion"],
)
def test_lengths_are_those_of_trl(make):
    rows, tokenizer = [make(" w5" * count) for count in range(1, 21)], tiny.make_tokenizer()
    lengths = processes.call(processes.CPU, lengths_in_trl, rows).value
    found = survey.of(rows, 20, "sft", {"max_length": 10}, tokenizer)
    assert (found["longest"], found["share_over"]) == (max(lengths), sum(n > 10 for n in lengths) / 20)
    assert found["share_lost"] == pytest.approx(sum(max(0, n - 10) for n in lengths) / sum(lengths))


def lengths_in_trl(rows):
    config = trl.SFTConfig("out", max_length=None, bf16=False)
    trainer = trl.SFTTrainer(tiny.make_model(), config, None, Dataset.from_list(rows), None, tiny.make_tokenizer())
    return [len(ids) for ids in trainer.train_dataset["input_ids"]]


def test_pairs_are_dropped_by_a_reward_model_and_a_sample_is_called_one():
    rows = [{"prompt": "w1", "chosen": " w2" * count, "rejected": " w3"} for count in (1, 9)]
    said = wording.data(survey.of(rows, 2000, "reward", {"max_length": 8}, tiny.make_tokenizer()))
    assert "a sample of 2" in said and "About 1,000 of 2,000 rows are dropped at max_length=8" in said


def size_with(overrides):
    tiny.make_config("llama", layers=1).save_pretrained("model")
    tiny.make_tokenizer().save_pretrained("model")
    Path("rows.jsonl").write_text("".join(f'{{"text": "{" w1" * count}"}}\n' for count in range(1, 201)))
    try:
        return worker.size("qwen3-0.6b-sft", ["model_name_or_path=model", *overrides], None, None, {"": 10})
    except UsageError as error:
        return str(error)


def test_shapes_only_refuses_data_that_is_not_there():
    assert "there is no file" in processes.call(processes.NEURON, size_with, ["dataset_name=absent.jsonl"]).value


@pytest.mark.full
def test_shapes_only_reads_the_data_and_gives_a_cost():
    sized = processes.call(processes.NEURON, size_with, ["dataset_name=rows.jsonl", "max_length=128"]).value
    assert "73 of 200 rows are cut" in str(sized)
    assert [one["steps"] for one in sized.estimates] == [7, 1, 1, 7] and sized.estimates[0]["cost"]


@pytest.mark.full
def test_a_script_gets_the_whole_answer():
    body = """
        often = dict(eval_strategy="steps", eval_steps=1, save_steps=1, logging_steps=1, load_best_model_at_end=True)
        config = trl.SFTConfig(**common, **often, max_length=16, num_train_epochs=2)
        trainer = trl.SFTTrainer(model, config, None, rows("text"), rows("text"), tokenizer)
        trainer.train()  # train
        trainer.save_modle()  # typo
    """
    run = rehearsed(body, "--steps=4", "--strict", "--price=3", marks=["train", "typo"])
    report = run.report
    assert run.status == 1 and f"{run.lines['typo']}: `trainer` has no `save_modle`" in run.table
    assert f"stopped at {run.lines['train']}" in run.table and "of 40 rows are cut at max_length=16" in run.table
    assert report["a_step"]["syncs"] <= 3 and all(one["planned"] for one in report["findings"])
    assert report["estimates"][0]["steps"] == 40 and report["estimates"][0]["cost"] and wording.ESTIMATES in run.page
    assert run.table.endswith("Next, after the fix:\n  neuron-hf rehearse train.py\n")


@pytest.mark.parametrize(
    ("rest", "typos"),
    [
        ("", None),
        ("print(lenght)", ["`lenght` is not defined; the nearest is `length`"]),
        ("length.apend(1)", ["`length` has no `apend`; the nearest is `append`"]),
        ("import os; os.getcwd(); print(later := 1, later, [x for x in length], sep='')", []),
        ("length = 'a'; length.upper()", []),
        ("hasattr(length, 'new') and length.new", []),
        ("found.new = 1; found.new", []),
    ],
)
def test_what_follows_training_is_read(rest, typos, tmp_path):
    script = f"def main():\n    length = []\n    train()\n    {rest}\nif True:\n    main()\n"
    (path := tmp_path / "train.py").write_text(script)

    def train():
        raise SystemExit(unreached.here())

    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(path), {"train": train, "found": object()}, "__main__")
    found = stop.value.code
    assert (found and [typo.partition("train.py:4: ")[2] for typo in found.typos]) == typos


def test_the_next_command_repeats_no_secret():
    overrides = ("max_length=512", "hardware=trn2.48xlarge", "run_name=s3cret", "env.PIN=1234", "sizing.read_data=no")
    said = next_command.after_sizing(Job("qwen3-0.6b-sft", overrides), SIZED, [])
    assert said.endswith("run qwen3-0.6b-sft max_length=512 hardware=trn2.48xlarge 'run_name=***' 'env.PIN=***'")


def test_a_job_that_does_not_fit_is_sized_next_with_its_fix():
    sized = dataclasses.replace(SIZED, peak_bytes=3, has_adapter=True)
    assert "LoRA" not in str(sized) and "LoRA" in str(dataclasses.replace(sized, has_adapter=False))
    sized = dataclasses.replace(sized, shorter=Suggestion(("max_length=256",), "1 core", 1, 1))
    assert "max_length=256" in str(sized)
    said = next_command.after_sizing(Job("qwen3-0.6b-sft"), sized, ["3"])
    assert said.endswith("rehearse --shapes-only --price=3 qwen3-0.6b-sft max_length=256")


def test_a_long_stage_shows_signs_of_life_and_none_of_the_jobs_output(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_OF_SILENCE", 0.02)
    monkeypatch.setattr(progress, "_SECONDS_A_LOOK", 0.01)
    progress.mark("step 1")
    (log := tmp_path / "log").write_text(f"a secret\n 50%|{capsys.readouterr().err}")
    with progress.following(log, "loading"):
        time.sleep(0.3)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) > 1 and all(line.endswith(" s  step 1") for line in lines)
