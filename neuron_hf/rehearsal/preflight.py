"""What `run --dry-run` can find wrong with a job on any machine. Importing this loads no torch."""

import os
import warnings
from pathlib import Path

from neuron_hf.errors import UsageError
from neuron_hf.recipes import catalog
from neuron_hf.rehearsal.jobs import Job
from neuron_hf.rehearsal.jobs.redaction import Redactor
from neuron_hf.rehearsal.sizing import process


def check(job: Job, sees_files: bool) -> list[str]:
    """Raises what the run would, and returns what could not be checked. `sees_files`: the job's files are here."""
    if not catalog.is_recipe(job.target):
        return _check_script(job.target)
    try:
        doubts: list[str] = process.call("check", job.recipe(), job.target, job.arguments, sees_files)
    except process.Died as death:  # such as for want of a C++ compiler
        doubts = [f"the data and the options were not checked: {str(death).splitlines()[-1]}"]
    return list(map(Redactor(job), doubts))


def _check_script(path: str) -> list[str]:
    if not os.path.isfile(path):  # it is in the pods' image
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        place = f"{path}:{error.lineno}" if getattr(error, "lineno", None) else path  # type: ignore[union-attr]
        raise UsageError(f"{place}: {getattr(error, 'msg', error)}. Python cannot read this script.") from None
    return []
