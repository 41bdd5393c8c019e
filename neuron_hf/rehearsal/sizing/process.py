"""Calls a function of `worker` in a child process that has the emulator. Importing this loads no torch."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from neuron_hf import backend, hardware
from neuron_hf.errors import UsageError
from neuron_hf.recipes import catalog
from neuron_hf.rehearsal import progress

_LAST_LINES = 12
# Whatever launched this process must not shape the job.
_LAUNCH_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ACCELERATE_", "FSDP_", "PARALLELISM_")


class Died(UsageError):
    pass


def call(function: str, recipe: catalog.Recipe, *arguments: object) -> Any:
    with tempfile.TemporaryDirectory(prefix="neuron-hf-sizing-") as scratch:
        folder = Path(scratch)
        (folder / "request").write_bytes(pickle.dumps((function, arguments)))
        # -P: a file in the working folder must not stand in for a library
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", scratch]
        with open(folder / "log", "wb") as log, progress.following(folder / "log", "loading the libraries"):
            variables = _variables(recipe, scratch)
            child = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        if child.returncode:
            ending = "\n".join((folder / "log").read_text(errors="replace").splitlines()[-_LAST_LINES:])
            raise Died(f"{recipe.name} failed when it was run on shapes alone:\n{ending}")
        answer = pickle.loads((folder / "answer").read_bytes())
    if isinstance(answer, UsageError):
        raise answer
    return answer


def _variables(recipe: catalog.Recipe, scratch: str) -> dict[str, str]:
    own = changes(recipe.hardware.instance) | {"TMPDIR": scratch}
    return {name: value for name, value in (os.environ | recipe.env | own).items() if value is not None}


def changes(instance: str) -> dict[str, str | None]:
    """To this process's variables."""
    unset = [name for name in os.environ if name.startswith(_LAUNCH_VARIABLES)]
    # Generation gives its cache a share of the core.
    own = backend.emulation_variables(hardware.instance(instance).gib_a_core) | {"NEURON_HF_HEAD": "torch"}
    return dict.fromkeys([*unset, "NEURON_HF_STRICT", "NEURON_HF_PROFILE_STEPS"]) | own
