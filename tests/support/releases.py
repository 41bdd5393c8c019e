"""The oldest supported releases of TRL and Transformers, installed on first use beside the current ones."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

OLD_TRL = ("1.14.2", "1.15.0")
OLD_TRANSFORMERS = "5.19.0"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "neuron-hf", "test-releases")


def env(trl_version):
    """Merge into an environment of `tests.support.processes`: `NEURON | env("1.15.0")`."""
    folders = [_installed("trl", trl_version), _installed("transformers", OLD_TRANSFORMERS)]
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def _installed(package, version):
    folder = CACHE / f"{package}-{version}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = Path(f"{folder}.partial")  # renamed once complete, so a killed install is never used
            shutil.rmtree(partial, ignore_errors=True)
            command = [*_installer(), "--quiet", "--no-deps", "--target", str(partial), f"{package}=={version}"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"`{' '.join(command)}` failed:\n{done.stdout}{done.stderr}")
            partial.rename(folder)
    return folder


def _installer():
    if importlib.util.find_spec("pip") is None and (uv := shutil.which("uv")):  # uv's environments have no pip
        return [uv, "pip", "install", "--python", sys.executable]
    return [sys.executable, "-m", "pip", "install", "--no-compile"]
