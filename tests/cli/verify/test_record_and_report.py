"""What `verify` leaves behind, and how it takes a probe that crashes or hangs."""

import json
import platform
import sys

import numpy as np
import pytest
import torch  # noqa: F401  (it starts the emulator)

from neuron_hf.backend import aws, cache, verified
from neuron_hf.cli import commands
from neuron_hf.cli.verify import report, runner
from neuron_hf.cli.verify.checks import CHECKS, Step
from neuron_hf.cli.verify.findings import Finding, better_head, expect, within
from neuron_hf.shapes import cost_model
from neuron_hf.shapes.planner import Examples, Run, make_plan
from neuron_hf.training.head import nki, record, vocabulary
from tests.rehearsal.test_safety import LISTENERS

RIGHT = expect("right", True)


def speed(times):
    return Finding("note", "speed", value=times)


@pytest.mark.parametrize(
    ("findings", "overall", "head"),
    [
        ([RIGHT, speed(1.5)], "passed", "nki"),
        ([RIGHT, speed(1.5)], "incomplete", "nki"),
        ([RIGHT, speed(1.01)], "passed", "torch"),
        ([RIGHT, speed(None)], "passed", "torch"),
        ([RIGHT, speed(1.5)], "failed", "torch"),
        ([RIGHT, within("right", float("nan"), 1), speed(1.5)], "passed", "torch"),
        ([RIGHT, expect("right", None), speed(1.5)], "incomplete", "torch"),
    ],
)
def test_nki_must_be_right_and_faster(findings, overall, head):
    assert better_head(findings, overall) == head


@pytest.fixture
def recorded_nki(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(nki.SETTING, raising=False)
    verified.write(verified.Record("passed", "nki", record.kernels(), {"shape_compile": 1000.0}))
    verified.in_force.cache_clear()
    yield
    verified.in_force.cache_clear()


@pytest.fixture
def on_hardware(recorded_nki, monkeypatch):
    monkeypatch.setattr(cache, "compiler", lambda: "neuronx-cc-2")


def head_in_use():
    return "torch" if nki.chosen_statistics() is vocabulary.statistics else "nki"


def test_the_record_chooses_the_head_unless_the_variable_does(on_hardware, monkeypatch):
    assert head_in_use() == "nki"
    monkeypatch.setenv(nki.SETTING, "torch")
    assert head_in_use() == "torch"


def test_the_emulator_ignores_the_record(recorded_nki):
    assert (head_in_use(), cost_model.own_times()) == ("torch", cost_model.CALIBRATED)


def test_other_kernels_end_the_head_and_leave_the_times(on_hardware, monkeypatch):
    monkeypatch.setattr(record, "kernels", lambda: "other")
    assert (head_in_use(), cost_model.own_times().shape_compile) == ("torch", 16 * 60)


def test_the_planner_follows_the_measured_times(on_hardware):
    lengths = np.random.default_rng(0).lognormal(5.5, 0.8, 2000).clip(2, 2048).astype(int)

    def shapes(**times):
        verified.write(verified.Record(times=times))
        verified.in_force.cache_clear()
        return make_plan(
            [Examples.of_columns([lengths], lengths, 8)], Run(cost_model.QWEN3_0_6B, 1500, passes=4)
        ).shapes

    assumed = shapes()
    assert shapes(shape_compile=70.0, graph_launch=1e-3) == assumed  # as two machines of one kind would differ
    assert len(shapes(shape_compile=600.0)) < len(assumed) < len(shapes(shape_compile=6.0))
    assert len(shapes(layer_flops_a_second=2e14)) < len(assumed)
    assert shapes(graph_launch=0.1)[0].length > 4 * assumed[0].length  # fewer passes


@pytest.mark.parametrize(
    "change", [(aws, "version", lambda name: "99"), (aws, "chip", lambda: "trn3"), (platform, "node", lambda: "other")]
)
def test_the_record_holds_for_one_machine_and_its_releases(change, on_hardware, monkeypatch):
    monkeypatch.setattr(*change)
    assert (head_in_use(), cost_model.own_times()) == ("torch", cost_model.CALIBRATED)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"version": 3}, "newer neuron-hf"),
        *(({"times": times}, "cannot be read") for times in ([], {"sync": 0}, {"sync": "1"}, {"sync": float("nan")})),
    ],
)
def test_a_newer_or_damaged_record_is_ignored_aloud(change, said, on_hardware, messages):
    verified.path().write_text(json.dumps(json.loads(verified.path().read_text()) | change))
    assert (head_in_use(), said in messages[0]) == ("torch", True)


def test_a_report_holds_no_secret_and_output_stays_text(monkeypatch):
    variables = {"HF_TOKEN": "s3cr3t-one", "NEURON_API_KEY": "s3cr3t-two", "NKI_TRACE_CACHE_URL": "s3://s3cr3t-bucket"}
    for name, value in (variables | {"NEURON_CC_FLAGS": "--model-type=transformer", "HOME": "/fsx/alice"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(platform, "node", lambda: "ip-10-1-2-3")
    output = (
        "s3cr3t-one ftp://alice:s3cr3t@place hf_s3cr3ts3cr3ts3cr3ts3 /fsx/alice/x.py /home/alice/y.py\n"
        "```\n# ip-10-1-2-3 10.1.2.3:80 torch-neuronx 2.14.3.0.1"
    )
    failure = Finding("FAIL", "claim", "a | b\n<img> s3cr3t-two")
    text = report.render({"emulated": False, "chip": "trn2"}, "failed", {"keys": ([failure], output)}, [])
    assert not any(private in text for private in ("s3cr3t", "alice", "10.1.2.3", "10-1-2-3", "\n```"))
    assert all(kept in text for kept in ("--model-type=transformer", "2.14.3.0.1", r"| a \| b \<img> "))


@pytest.mark.parametrize(
    ("code", "detail"),
    [
        ("import os; print('boom', flush=True); os.abort()", "it ended with status -6: boom"),
        ("import os, time; time.sleep(99) if os.environ['RANK'] == '0' else exit(4)", "it ended with status 4"),
        ("import time; time.sleep(99)", "it was stopped"),
    ],
)
def test_a_crash_or_a_hang_is_a_failure(code, detail, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "_command", lambda *_: [sys.executable, "-c", code])
    monkeypatch.setattr(runner, "SECONDS_A_PROBE", 0.3 if "stopped" in detail else 90)
    (finding,) = runner.run_check(
        (Step("any", least_ranks=1 + ("RANK" in code)),), tmp_path / "check", cores=2
    ).findings
    assert (finding.status, finding.detail.startswith(detail)) == ("FAIL", True)


@pytest.mark.parametrize(("check", "cores"), [("collectives", 1), ("subgroups", 2)])
def test_too_few_cores_cannot_report_on_collectives(check, cores, tmp_path):
    (finding,) = runner.run_check(CHECKS[check], tmp_path / "check", cores).findings
    assert finding.status == "not reported"


def test_a_report_that_cannot_be_written_is_refused_at_once(tmp_path, capsys):
    assert commands.main(["verify", "--report", str(tmp_path / "no" / "report.md")]) == 2
    assert "--report" in capsys.readouterr().err


def test_the_ranks_listen_on_the_loopback_only(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_command", lambda *_: [sys.executable, "-c", LISTENERS])
    run = runner.run_check((Step("any", least_ranks=2),), tmp_path / "check", cores=2)
    assert run.output.count("listening: 127.0.0.1 .") == 2, run.output
