"""Recipes trained in real processes, by `accelerate launch` and by TRL's commands."""

import importlib.util
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from neuron_hf.recipes import catalog, runner
from neuron_hf.rehearsal.sizing import worker
from tests.recipes import shrunk
from tests.support import processes

BY_DEFAULT = {"llama-3-8b-lora", "smollm2-135m-sft"}
EVERY_RECIPE = [pytest.param(name, marks=[] if name in BY_DEFAULT else pytest.mark.full) for name in catalog.names()]


@pytest.mark.parametrize("name", EVERY_RECIPE)
def test_a_shrunk_recipe_trains_and_saves(tmp_path, name):
    recipe = catalog.resolve(name)
    sees = recipe.model_config["model_type"] == "qwen2_vl"
    if sees and not importlib.util.find_spec("torchvision"):
        pytest.skip("Qwen2-VL's processor needs torchvision")
    done = shrunk.launch(tmp_path, name, shrunk.shrink(name, tmp_path))

    assert "takes the fixed path" in done.stderr
    assert sees or "late compiles    0\n" in done.stderr
    assert "is laid out for" not in done.stderr
    norms = shrunk.logged(tmp_path / "out", "grad_norm")
    assert len(norms) == shrunk.STEPS
    assert all(0 < norm < math.inf for norm in norms)
    assert bool(shrunk.logged(tmp_path / "out", "eval_loss")) == ("eval_strategy" in recipe.arguments)

    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    before, after = (kind.from_pretrained(tmp_path / "model") for _ in range(2))
    if recipe.arguments.get("use_peft"):
        after = peft.PeftModel.from_pretrained(after, tmp_path / "out", torch_device="cpu")
    else:
        after = kind.from_pretrained(tmp_path / "out", dtype="float32")
    with torch.no_grad():
        old, new = (model(torch.arange(5, 25)[None]).logits for model in (before, after))
    assert 0 < (new - old).norm() < 0.5 * old.norm()


def train_and_size(task):
    Path("task.yaml").write_text(f"model: qwen3-0.6b\ntask: {task}\n")
    overrides = shrunk.shrink("task.yaml", Path.cwd())
    sized = worker.size("task.yaml", overrides, 8, known=None)
    runner.run(catalog.resolve("task.yaml", overrides))
    return sized, shrunk.logged(Path("out"), "grad_norm")


@pytest.mark.full
@pytest.mark.parametrize("task", ["kto", "reward", "rloo", "distillation"])
def test_a_task_without_a_recipe_trains_and_is_sized(task):
    (sized, norms), output = processes.call(processes.NEURON, train_and_size, task)
    assert len(norms) == shrunk.STEPS and all(0 < norm < math.inf for norm in norms)
    assert "late compiles    0\n" in output
    assert sized.fits and sized.data["rows"] == 64 and sized.estimates[0]["steps"] == shrunk.STEPS


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama-3-8b-sft-gsm8k", "qwen3-0.6b-dpo", "smollm2-135m-grpo"])
def test_trl_trains_a_printed_recipe_as_the_runner_does(tmp_path, name):
    recipe = catalog.resolve(name)
    overrides = [*shrunk.shrink(name, tmp_path), "hardware.cores_per_node=1"]
    data = ["--data", "rows"] if recipe.dataset_columns else []
    printed = shrunk.command(tmp_path, "neuron-hf", "recipes", name, *overrides, "output_dir=by_trl", *data).stdout
    (tmp_path / "printed.yaml").write_text(printed)
    shrunk.command(tmp_path, "trl", recipe.trainer, "--config", "printed.yaml", "--nproc_per_node", 1, "--standalone")
    shrunk.launch(tmp_path, name, overrides)
    for key in ("loss", "grad_norm", "learning_rate"):
        by_trl, ours = (shrunk.logged(tmp_path / out / f"checkpoint-{shrunk.STEPS}", key) for out in ("by_trl", "out"))
        assert len(ours) == shrunk.STEPS
        assert by_trl == pytest.approx(ours, rel=1e-6)


@pytest.mark.full
def test_one_command_starts_and_resumes_on_the_same_held_out_rows(tmp_path):
    name = "qwen3-0.6b-sft"
    overrides = [*shrunk.shrink(name, tmp_path), "hardware.cores_per_node=1", "resume_from_checkpoint=true"]
    overrides += ["dataset_name=data/train.jsonl", "test_split_size=0.1", "eval_strategy=steps", "eval_steps=4"]
    assert "starting at step 0" in shrunk.launch(tmp_path, name, overrides).stderr
    unbroken = {key: shrunk.logged(tmp_path / "out", key) for key in ("loss", "eval_loss")}
    shutil.rmtree(tmp_path / "out" / f"checkpoint-{shrunk.STEPS}")
    shutil.rmtree(tmp_path / "cache")
    assert "checkpoint-2" in shrunk.launch(tmp_path, name, overrides).stderr
    assert {key: shrunk.logged(tmp_path / "out", key) for key in unbroken} == unbroken


@pytest.mark.full
@pytest.mark.parametrize("trainer", ["sft", "grpo"])
def test_smollm2_learns_in_full(tmp_path, trainer):
    name = f"smollm2-135m-{trainer}"
    assert "late compiles    0\n" in shrunk.launch(tmp_path, name, []).stderr
    if trainer == "sft":
        first, last = shrunk.logged(tmp_path / "outputs" / name, "eval_loss")
        assert last < first / 10
    else:
        rewards = shrunk.logged(tmp_path / "outputs" / name, "reward")
        assert sum(rewards[-3:]) > sum(rewards[:3])
