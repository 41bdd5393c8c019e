"""A new user's slips on the command line."""

import types

import pytest

import neuron_hf
from neuron_hf.cli import commands
from neuron_hf.recipes import catalog
from neuron_hf.rehearsal import jobs, sizing

RECIPE = "smollm2-135m-sft"


@pytest.fixture(autouse=True)
def no_job_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobs, "run", lambda *_, **__: pytest.fail("the job started"))


def test_no_arguments_lists_the_commands(capsys):
    assert commands.main([]) == 2
    said = capsys.readouterr().err
    assert all(name in said for name in commands.COMMANDS)


def test_a_misspelt_option_shows_the_right_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        commands.main(["rehearse", "--strct", RECIPE])
    said = capsys.readouterr().err
    assert "--strct" in said and "[--strict]" in said


@pytest.mark.parametrize(
    ("command", "switch"),
    [("run", "--dry-run"), ("rehearse", "--strict"), ("rehearse", "--shapes-only"), ("precompile", "--execute")],
)
def test_a_switch_after_the_job_is_not_lost_silently(command, switch, messages, capsys):
    assert commands.main([command, RECIPE, switch]) == 2
    assert f"{switch} goes before the recipe" in capsys.readouterr().err
    assert commands.main([command, "missing.py", switch]) == 2
    assert any(f"{switch} follows the script" in message for message in messages)


@pytest.mark.parametrize("words", [["llama-3-8b-sft-gsm8k"], ["--ranks", "64", __file__]])
def test_precompile_starts_no_more_ranks_than_there_are_cores(words, capsys):
    assert commands.main(["precompile", *words]) == 2
    assert "needs 64 cores, and this machine has 4" in capsys.readouterr().err


def test_shapes_only_says_where_its_report_is(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sizing, "size", lambda *_, **__: types.SimpleNamespace(fits=True, as_json=dict))
    assert commands.main(["rehearse", "--shapes-only", RECIPE]) == 0
    assert "rehearsal/report.json" in capsys.readouterr().err
    assert (tmp_path / "rehearsal" / "report.json").exists()


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        commands.main(["--version"])
    assert capsys.readouterr().out == f"neuron-hf {neuron_hf.__version__}\n"


@pytest.mark.parametrize(("kind", "key"), [("models", "model"), ("tasks", "task"), ("hardware", "hardware")])
def test_all_that_is_listed_can_be_named(kind, key, capsys):
    assert commands.main(["list", kind]) == 0
    heading, *names = (line.split()[0] for line in capsys.readouterr().out.splitlines())
    assert heading == f"{key}=" and set(catalog.names(catalog.PARTS[key])) <= set(names)
    for name in names:
        catalog.resolve("qwen3-0.6b-grpo" if key != "task" else "llama-3.1-8b-sft-gsm8k", [_choice(key, name)])


def _choice(key, name):
    return f"task=[sft, {name}]" if name.endswith("lora") else f"{key}={name}"


@pytest.mark.parametrize("price", ["free", "0", "-1", "nan", "12,5", "trn2.48xlarge=", "p5.48xlarge=3"])
def test_a_bad_price_is_refused_before_any_work(price, capsys):
    assert commands.main(["rehearse", f"--price={price}", RECIPE]) == 2
    assert "trn2.48xlarge" in capsys.readouterr().err
