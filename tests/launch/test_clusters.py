"""Real jobs on two nodes. These need root and system packages, and skip without them."""

import contextlib
import json
import os
import re
from pathlib import Path

import psutil
import pytest

from tests.launch import jobs, machines
from tests.support import processes

pytestmark = pytest.mark.full
TRAIN = jobs.HERE / "train_tiny.py"


@pytest.fixture(scope="module")
def stock_losses():
    return processes.call(processes.CPU, "tests.launch.train_tiny:train", ".", use_cpu=True).value[1]


def reports(output, ranks):
    return [json.loads((output / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def test_two_namespaces_train_one_job_as_two_nodes(stock_losses, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    run = [*jobs.NEURON_HF, "run", "--name=pair", "--nodes=2", "--cores=2", f"--first-node={machines.ADDRESSES[0]}"]
    with machines.two_machines() as both, contextlib.ExitStack() as stack:
        commands = [[*machine, *run, f"--node={index}", TRAIN, "{output}"] for index, machine in enumerate(both)]
        nodes = [stack.enter_context(jobs.started(command, "log")) for command in commands]
        assert [node.wait(900) for node in nodes] == [0, 0], Path("log").read_text()

    found = reports(Path("outputs/runs/pair/output"), 4)
    networks = [report["network"] for report in found]
    assert networks[0] == networks[1] != networks[2] == networks[3]
    assert found[0]["losses"] == pytest.approx(stock_losses, abs=1e-4)
    assert re.search(r"late compiles +0", Path("log").read_text())


def test_slurm_warns_the_ranks_before_its_time_limit(monkeypatch):
    monkeypatch.setenv("SECONDS_TO_SAVE", "3")
    output, log = Path("runs/short/output"), Path("runs/short/slurm.log")
    with machines.slurm() as call:
        call(*jobs.NEURON_HF, "use", "slurm", "--folder=.", "--sbatch=--time=4")
        options = ["--name=short", "--nodes=2", "--cores=1"]
        call(*jobs.NEURON_HF, "run", *options, jobs.HERE / "report_rank.py", "--out={output}")
        jobs.wait_until(lambda: not call("squeue", "-h"), log)
        assert "ExitCode=143:0" in call("scontrol", "show", "job")  # and not killed at the limit
    assert len(list(output.glob("saved-*"))) == 2, log.read_text()


def test_slurm_runs_a_job_and_a_requeued_one_resumes(stock_losses, monkeypatch):
    monkeypatch.delenv("NEURON_HF_CACHE_DIR", raising=False)
    shared = Path("100%j 'shared' $(touch expanded)").absolute()
    output, log = shared / "runs/pair/output", shared / "runs/pair/slurm.log"
    with machines.slurm() as call:

        def state():
            return call("squeue", "-h", "--states=all", "-o", "%T", "-j", number).strip()

        call(*jobs.NEURON_HF, "use", "slurm", "--folder", shared, "--sbatch=--partition=trn")
        options = ["--name=pair", "--nodes=2", "--cores=1"]
        said = call(*jobs.NEURON_HF, "run", *options, TRAIN, "{output}", "--dawdle", *jobs.AWKWARD)
        number = re.search(r"Slurm job (\d+)", said)[1]
        jobs.wait_until(lambda: (output / "under-way").exists() or state() == "FAILED", log)
        assert state() == "RUNNING", log.read_text()
        ours = [one for one in psutil.process_iter(["cmdline"]) if str(shared) in " ".join(one.info["cmdline"] or ())]
        assert len(ours) >= 5  # srun, and each node's launcher and rank
        assert jobs.TOKEN not in str([one.info for one in ours]) + call("scontrol", "show", "job", number)

        call("scontrol", "requeue", number)
        jobs.wait_until(lambda: state() in ("COMPLETED", "FAILED"), log)
        assert state() == "COMPLETED", log.read_text()

    first, second = reports(output, 2)
    assert first["network"] != second["network"]
    assert 2 <= int(first["resumed"].removeprefix(f"{output}/checkpoint-")) < len(stock_losses)
    assert first["losses"] == pytest.approx(stock_losses, abs=1e-4)
    assert (second["words"], second["token"]) == (["--dawdle", *jobs.AWKWARD], len(jobs.TOKEN))
    assert second["cache"] == str(shared / "cache") and os.listdir(shared / "cache")
    assert jobs.files_with_token(".") == [] and not list(Path().rglob("expanded"))
