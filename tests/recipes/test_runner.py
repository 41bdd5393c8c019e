"""What the runner and TRL's own scripts make of a recipe, short of training."""

import importlib
import sys
from pathlib import Path

import pytest
import trl.rewards

from neuron_hf.cli import commands
from neuron_hf.errors import UsageError
from neuron_hf.recipes import __main__ as entry
from neuron_hf.recipes import catalog, runner
from tests.recipes import shrunk

SFT = "smollm2-135m-sft"


@pytest.mark.parametrize("name", catalog.names())
def test_trls_parser_takes_every_printed_key(name, capsys):
    assert commands.main(["recipes", name, "dataset_columns=null", "learning_rate=3e-5"]) == 0
    Path("printed.yaml").write_text(capsys.readouterr().out)
    recipe = catalog.resolve(name)
    parser = importlib.import_module(f"trl.scripts.{recipe.trainer}").make_parser()
    script, training, model, _ = parser.parse_args_and_config(["--config", "printed.yaml"])
    assert (training.learning_rate, script.dataset_name) == (3e-5, recipe.arguments["dataset_name"])
    assert model.use_peft == recipe.arguments.get("use_peft", False)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr_scheduler_type=cosin", "the nearest is 'cosine'"),
        ("dtype=bf16", "the nearest is 'bfloat16'"),
        ("load_best_model_at_end=true", "load_best_model_at_end"),
        ("dataset_name=absent.jsonl", "there is no file"),
        ("max_steps", "not of the form key=value"),
    ],
)
def test_a_fault_ends_the_run_without_a_traceback(override, message, capsys):
    assert entry.main([SFT, override]) == 2
    assert message in capsys.readouterr().err


def test_a_launch_unlike_the_recipes_hardware_is_announced(messages):
    entry.main([SFT, "dataset_name=absent.jsonl"])
    assert not [message for message in messages if "laid out" in message]
    entry.main([SFT, "dataset_name=absent.jsonl", "hardware=4-cores"])
    assert "4 cores: DP 4, but this launch has 1 rank" in messages[-1]


def test_reward_functions_go_by_trls_names(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("own_rewards.py").write_text("def one(**_): return 1")
    assert runner.reward_function("own_rewards.one")() == 1
    assert runner.reward_function("think_format_reward") is trl.rewards.think_format_reward
    with pytest.raises(UsageError, match="the nearest is 'accuracy_reward'"):
        runner.reward_function("acuracy_reward")
    with pytest.raises(UsageError, match="cannot import"):
        runner.reward_function("absent.one")


def test_lora_targets_that_the_model_lacks_are_named(capsys):
    overrides = shrunk.shrink(SFT, Path.cwd())
    assert entry.main([SFT, *overrides, "use_peft=true", "lora_target_modules=q_prj, v_prj"]) == 2
    assert "lora_target_modules" in capsys.readouterr().err
