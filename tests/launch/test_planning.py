import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from neuron_hf.cli.clusters import cluster, local, planning
from neuron_hf.launch.job import Job
from neuron_hf.recipes import catalog
from tests.launch import jobs
from tests.support import processes

RECIPE = "smollm2-135m-sft"
TP = "distributed_type: FSDP\nnum_processes: 4\nparallelism_config:\n  parallelism_config_tp_size: 4\n"


@pytest.fixture
def planned(cli, monkeypatch):
    """The job that a local run would start."""
    started = []
    monkeypatch.setattr(local, "start", lambda job, node, address: started.append(job))

    def plan(*words):
        cli("run", *words)
        return json.loads(started.pop().text)

    return plan


def test_a_cluster_is_remembered_until_it_is_replaced(cli):
    assert "this machine" in cli("use")
    cli("use", "slurm", "--folder", "runs", "--sbatch=--time=1:00:00")
    assert cluster.load() == cluster.Slurm(os.path.abspath("runs"), ["--time=1:00:00"])
    assert "--nodes" in cli("use", "slurm", "--folder", "other", "--sbatch=--nodes=2", status=2)
    assert "--time=1:00:00" in cli("use")
    cli("use", "local")
    assert cluster.load() is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "Upgrade neuron-hf"),
        ("", "Cannot read"),
        ("[" * 100_000, "Cannot read"),
        ("[]", "no version"),
        ('{"version": 1, "kind": []}', "not one of"),
        ('{"version": 1, "kind": "slurm"}', "folder"),
        ('{"version": 1, "kind": "slurm", "folder": 3}', "of type str"),
        ('{"version": 1, "kind": "slurm", "folder": "/a", "sbatch": ["script.sh"]}', "long option"),
    ],
    ids=range(8),
)
def test_a_damaged_cluster_file_is_named_and_can_be_replaced(cli, text, message):
    cluster.path().parent.mkdir(parents=True)
    cluster.path().write_text(text)
    said = cli("run", "--dry-run", "train.py", status=2)
    assert message in said and str(cluster.path()) in said
    cli("use", "local")


def test_a_recipe_gets_the_runs_folder_and_resumes_in_it(planned):
    job = planned("--name", "first", "--cores", "2", RECIPE, "max_steps=3")
    recipe = catalog.resolve(job["arguments"][0], job["arguments"][1:])
    assert recipe.arguments["output_dir"] == os.path.abspath("outputs/runs/first/output")
    assert (recipe.arguments["resume_from_checkpoint"], recipe.hardware.cores, job["cores"]) == (True, 2, 2)
    assert planned(RECIPE)["folder"] != planned(RECIPE)["folder"]
    assert planned("qwen3-0.6b-sft")["name"].startswith("qwen3-0-6b-sft-")
    assert not Path("outputs").exists()


def test_a_recipes_own_choices_are_kept(planned):
    words = [RECIPE, "output_dir=mine", "resume_from_checkpoint=false"]
    assert planned(*words)["arguments"] == words


def test_a_gpu_config_is_read_as_accelerate_wrote_it(planned):
    Path("gpu.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: 2,3\nmixed_precision: no\n")
    job = planned("--config", "gpu.yaml", "train.py")
    assert (job["cores"], job["variables"]["NEURON_RT_VISIBLE_CORES"]) == (2, "2,3")
    assert job["accelerate"]["mixed_precision"] == "no"


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (TP, ["--cores=2"], "multiply to 4"),
        (TP.replace("parallelism_config_tp", "tp"), [], "parallelism_config_tp_size"),
        (TP.replace("num_processes", "num_process"), [], "config.yaml:2.*num_processes"),
        (TP.replace("FSDP", "DEEPSPEED"), [], "distributed_type"),
        (TP + "num_machines: 3\n", [], "multiple of num_machines"),
        (TP + "gpu_ids: 0-1,2-3\n", [], "mixes a list and a range"),
    ],
)
def test_a_bad_config_is_refused_before_it_is_queued(cli, config, options, message):
    Path("config.yaml").write_text(config)
    said = cli("run", "--dry-run", "--config=config.yaml", *options, "train.py", status=2)
    assert all(part in said for part in message.split(".*"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a script"),
        (["absent.py"], "not a file"),
        (["smolm2-135m-sft"], RECIPE),
        ([RECIPE, "lerning_rate=1"], "learning_rate"),
        (["--config=a.yaml", RECIPE], "its own Accelerate config"),
        (["--name=../up", "train.py"], "cannot name a run"),
        (["--nodes=2", "train.py"], "--first-node"),
        (["--nodes=2", "--name=a", "--node=2", "--first-node=a", "train.py"], "counts from 0"),
        (["--nodes=2", "--name=a", "--node=0", "--first-node=a:b", "train.py"], "HOST[:PORT]"),
        (["--env=NOT_SET_ANYWHERE", "train.py"], "not set"),
        ([f"--env=HF_TOKEN={jobs.TOKEN}", "train.py"], "name alone"),
        (["train.py", f"--hub_token={jobs.TOKEN}"], "value of HF_TOKEN"),
        ([RECIPE, f"hub_token=hf_{'a' * 34}"], "Export it as HF_TOKEN"),
        ([RECIPE, jobs.TOKEN], "value of HF_TOKEN"),
    ],
)
def test_a_bad_request_names_its_cause(cli, words, message):
    assert message in cli("run", "--dry-run", *words, status=2)


def test_only_neuron_variables_are_written_down_and_never_the_token(planned, monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O2")
    monkeypatch.setenv("NKI_TRACE_CACHE_URL", f"scheme://me:{jobs.TOKEN}@place")
    monkeypatch.setenv("NEURON_SERVICE_PASSWORD", "open sesame")
    written = planned("--env=NEURON_SERVICE_PASSWORD", "train.py")["variables"]
    assert written["NEURON_CC_FLAGS"] == "-O2"
    assert not {"PATH", "HF_TOKEN", "NKI_TRACE_CACHE_URL", "NEURON_SERVICE_PASSWORD"} & written.keys()


def test_a_cluster_shares_one_cache_unless_the_user_chose_another(monkeypatch):
    def cache():
        return planning.plan(planning.Request(["train.py"]), cluster.Slurm("/fsx/me")).job.variables[
            "NEURON_HF_CACHE_DIR"
        ]

    monkeypatch.setenv("NEURON_HF_CACHE_DIR", "/fsx/team")
    assert cache() == "/fsx/team"
    monkeypatch.delenv("NEURON_HF_CACHE_DIR")
    assert cache() == "/fsx/me/cache"


def test_no_word_of_the_users_is_in_the_batch_script(cli):
    cli("use", "slurm", "--folder", "/fsx/100%j")
    batch = cli("run", "--dry-run", "--name=a", "train.py", *jobs.AWKWARD).rpartition("\nsbatch ")[2]
    assert "--output=/fsx/100%%j/runs/a/slurm.log" in batch
    assert "expanded" not in batch and "#SBATCH" not in batch


@pytest.mark.parametrize(
    ("option", "memory"),
    [("--mem-bind=local", "--mem=0"), ("--mem=1T", "--mem=1T"), ("--mem-per-cpu=4G", "--mem-per-cpu=4G")],
)
def test_a_slurm_job_gets_all_memory_unless_the_user_says_how_much(cli, option, memory):
    cli("use", "slurm", "--folder", "shared", f"--sbatch={option}")
    words = cli("run", "--dry-run", "train.py").rpartition("\nsbatch ")[2].split()
    assert [word for word in words if word.startswith(("--mem=", "--mem-per"))] == [memory]


def test_a_missing_scheduler_is_named(cli, monkeypatch):
    cli("use", "slurm", "--folder", "shared")
    monkeypatch.setenv("PATH", "")
    assert "Cannot run sbatch" in cli("run", "train.py", status=2)


def test_a_newer_job_file_is_refused():
    Path("job.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="Upgrade neuron-hf"):
        Job.read(Path("job.json"))


def test_planning_never_imports_torch():
    code = (
        f"from neuron_hf.cli.commands import main; import sys; main(['run', '--dry-run', '--no-checks', '{RECIPE}'])\n"
    )
    code += "sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], env=processes.environment({}), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_dry_run_reads_the_script(cli):
    Path("train.py").write_text("import trl\nprint('trained'\n")
    assert "train.py:2: '(' was never closed" in cli("run", "--dry-run", "train.py", status=2)
    assert "train.py" in cli("run", "--dry-run", "--no-checks", "train.py")
