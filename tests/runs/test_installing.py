"""The examples, run by a user who has installed the package and has no checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv

import pytest
import transformers

from tests.matrix.cell import Cell, make_rows, saved_model
from tests.support.processes import ROOT


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def from_wheel(folder):
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "outputs"))
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder / "wheels", source)
    return next((folder / "wheels").glob("*.whl"))


def from_git(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


def install(folder, requirement):
    """A new environment, which borrows the heavy dependencies of this one but not its editable install."""
    venv.create(folder / "env")
    python = folder / "env" / "bin" / "python"
    own = sysconfig.get_path("purelib", "venv", {"base": str(folder / "env")})
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    with open(os.path.join(own, "dependencies.pth"), "w") as paths:
        paths.write("\n".join(site.getsitepackages()))
    return python


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_the_sft_example_runs_from_an_install(tmp_path, source):
    python, work = install(tmp_path, source(tmp_path)), tmp_path / "work"
    work.mkdir()
    shutil.copy(ROOT / "examples" / "sft" / "train.py", work)
    make_rows(Cell("SFT"), 8, seed=0).to_json(work / "data" / "train.jsonl")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"NEURON_HF_EMULATE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}

    flags = ["--model_name_or_path", saved_model(Cell("SFT"), work / "model"), "--dataset_name", "data"]
    done = run(python, "train.py", *flags, "--max_steps", 6, "--learning_rate", 1e-2, cwd=work, env=env)
    assert all(line in done.stderr for line in ("path             fixed", "late compiles    0", "tokens a second"))
    logs = json.loads((work / "outputs" / "sft" / "trainer_state.json").read_text())["log_history"]
    assert logs[2]["loss"] < logs[0]["loss"]
    assert transformers.AutoModelForCausalLM.from_pretrained(work / "outputs" / "sft").device.type == "cpu"

    probe = "import importlib.util as u, neuron_hf.backend as b; print(b.__file__, u.find_spec('backend'))"
    where, top_level = run(python, "-c", probe, cwd=work, env=env).stdout.split()
    assert where.startswith(str(tmp_path / "env"))
    assert top_level == "None"


def test_the_examples_are_plain_trl_scripts():
    scripts = list((ROOT / "examples").glob("*/*.py"))
    assert len(scripts) >= 2
    assert not [script for script in scripts if "neuron" in script.read_text().lower()]
