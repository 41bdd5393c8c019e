"""What `run --dry-run` finds before a machine is rented."""

from pathlib import Path

import pytest

from neuron_hf.cli import commands
from neuron_hf.errors import UsageError
from neuron_hf.rehearsal.sizing import worker
from tests.support import processes, tiny

SFT, GRPO = "smollm2-135m-sft", "smollm2-135m-grpo"
NO_EVALUATION = ["eval_strategy=no", "eval_on_start=false"]


def save_files():
    tiny.make_config("llama").save_pretrained("model")
    tiny.make_tokenizer().save_pretrained("model")
    Path("broken.jsonl").write_text('{"text": "w1"}\n{"text": \n')
    Path("long.jsonl").write_text('{"text": "w1 w2 w3 w4 w5 w6"}\n{"text": "w1"}\n')


def check(name, overrides, sees_files):
    save_files()
    try:
        return worker.check(name, ["model_name_or_path=model", *overrides], sees_files)
    except UsageError as error:
        return str(error)


def checked(name, *overrides, sees_files=True):
    return processes.call(processes.NEURON, check, name, overrides, sees_files).value


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        (SFT, ["dataset_name=absent.jsonl"], "there is no file"),
        (SFT, ["dataset_name=broken.jsonl"], "broken.jsonl:2"),
        (GRPO, ["reward_funcs=absent.reward"], "cannot import the reward function"),
        (GRPO, ["reward_funcs=null"], "names no reward"),
        (GRPO, ["hardware=4-cores", "num_generations=3"], "(64) must be divisible by num_generations (3)"),
        (SFT, ["optim=lion_8bit"], "needs the GPU kernels"),
        (SFT, ["use_peft=true", "lora_target_modules=[q_prj]"], "lora_target_modules"),
        (SFT, ["model_name_or_path=./absent"], "cannot read the config"),
    ],
)
def test_a_mistake_is_refused(name, overrides, message):
    found = checked(name, *overrides)
    assert isinstance(found, str) and message in found


def test_a_sound_job_passes_and_is_told_of_rows_that_are_cut():
    (doubt,) = checked(SFT, "dataset_name=long.jsonl", "max_length=4", *NO_EVALUATION)
    assert "1 of 2 rows are cut at max_length=4" in doubt


def test_what_only_the_pods_may_have_is_a_doubt():
    doubts = checked(GRPO, "dataset_name=/shared/rows.jsonl", "reward_funcs=theirs.reward", sees_files=False)
    assert [doubt.partition(" could not")[0] for doubt in doubts] == ["a reward function", "the data"]


@pytest.mark.full
def test_the_command_refuses_and_prints_no_job(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert commands.main(["run", "--dry-run", "--local", SFT, "dataset_name=absent.jsonl"]) == 2
    out, err = capsys.readouterr()
    assert not out and "there is no file" in err
