"""Rehearses a job in a child process, and writes its report."""

import json
import math
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from neuron_hf import backend, files, hardware, settings
from neuron_hf.errors import UsageError
from neuron_hf.rehearsal import compiler, estimates, jobs, layout, progress, report, wording
from neuron_hf.rehearsal.jobs.redaction import Redactor
from neuron_hf.rehearsal.schema import RankResult, Report

DEFAULT_FOLDER = Path("rehearsal")
DEFAULT_INSTANCE = "trn2.3xlarge"
JSON, PAGE, LOG = "report.json", "report.html", "job.log"
_LOG_LINES = 25
_LOG_HEADING = b"The output of a job that neuron-hf rehearsed, with any secret that it printed\n"
# What the start of each file holds, if it is an earlier report's.
_MARKS = {JSON: rb'"version": \d+,\s+"(kind": "rehearsal"|fits":)', PAGE: b"<title>Rehearsal of ", LOG: _LOG_HEADING}
# A rehearsal reports late compiles, all of them, and profiles nothing.
_VARIABLES = {"NEURON_HF_STRICT": "0", "NEURON_HF_PROFILE_STEPS": None}


class Rehearsed(NamedTuple):
    report: Report | None  # None if the job died without a word
    folder: Path


def rehearse(
    job: jobs.Job,
    steps: int,
    ranks: int,
    instance_name: str | None,
    folder: Path | None,
    compiler_name: str | None = None,
    prices: estimates.Prices | None = None,
) -> Rehearsed:
    emulated, notes = (job, []) if job.is_script else layout.emulable(job)
    if not job.is_script:
        stated = emulated.recipe().hardware
        ranks, instance_name = stated.cores, instance_name or stated.instance
    instance = hardware.instance(instance_name or DEFAULT_INSTANCE)
    gib = _core_gib(instance)
    variables = backend.emulation_variables(gib) | _VARIABLES | compiler.variables(compiler_name)
    variables["OMP_WAIT_POLICY"] = os.environ.get("OMP_WAIT_POLICY", "PASSIVE")  # spinning is slow on a busy machine
    check_writable(folder or DEFAULT_FOLDER)
    with tempfile.TemporaryDirectory(prefix="neuron-hf-") as name:
        scratch = Path(name)
        _say(f"Rehearsing {steps} steps on the emulator. The job's output is in {scratch / LOG} until it ends.")
        with open(scratch / LOG, "wb") as log, progress.following(scratch / LOG, "loading the model and the data"):
            driver = "neuron_hf.rehearsal.driver:Rehearsal"
            outcome = jobs.run(
                emulated, driver, {"steps": steps}, scratch, ranks=ranks, variables=variables, output=log
            )
        seen: list[RankResult] = list(outcome.results.values())
        folder = folder or _outside([Path(path) for rank in seen for path in rank["output_folders"]])
        clear(folder)
        with open(scratch / LOG, "rb") as log, files.replacing(folder / LOG, private=True) as kept:
            kept.write(_LOG_HEADING)
            shutil.copyfileobj(log, kept)

    if not seen or (outcome.status and not any(rank["error"] for rank in seen)):
        _say("\n".join([tail(folder / LOG, job), *outcome.notes, _death(outcome.status)]))
        return Rehearsed(None, folder)
    result = report.assemble(job, instance, int(gib * 2**30), ranks, seen, [*notes, *outcome.notes])
    cores = ranks if job.is_script else job.recipe().hardware.cores
    result["estimates"] = report.whole_run(result, cores, prices or {})
    if compiler_name:
        result["compiler"] = compiler.assemble(compiler_name, seen, Redactor(job))
    if result["error"]:
        _say(tail(folder / LOG, job))
    elif result["memory"]["fits"] and not result["job"]["steps"]:
        result["error"] = "It ended without a training step, so there was nothing to rehearse."
    write_json(folder, result)
    _write_page(folder, result)
    return Rehearsed(result, folder)


def check_writable(folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UsageError(f"cannot write the report in {str(folder)!r}. Name another folder with --report.")
    for name, mark in _MARKS.items():
        is_vouched_for = name == LOG and (folder / JSON).exists()
        if os.path.lexists(path := folder / name) and not (is_vouched_for or re.search(mark, _start_of(path))):
            raise UsageError(f"{path} is no earlier report, and would be lost. Name another folder with --report.")


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(1024)
    except OSError:
        return b""


def clear(folder: Path) -> None:
    """So that an earlier report is never taken for this run's."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (JSON, PAGE, LOG):
        (folder / name).unlink(missing_ok=True)


def write_json(folder: Path, content: Mapping[str, object]) -> None:
    with files.replacing(folder / JSON) as file:
        file.write(f"{json.dumps(content, indent=1)}\n".encode())


def _write_page(folder: Path, result: Report) -> None:
    from neuron_hf.rehearsal import page  # matplotlib is slow to load

    with files.replacing(folder / PAGE) as file:
        file.write(page.render(result).encode())


def _core_gib(instance: hardware.Instance) -> float:
    text = settings.text("NEURON_HF_EMULATE_MEMORY_GIB", str(instance.gib_a_core))
    try:
        gib = float(text)
    except ValueError:
        gib = math.nan
    if not 0 < gib < 2**32:
        raise UsageError(f"NEURON_HF_EMULATE_MEMORY_GIB={text!r} is not understood. Set it to a number of GiB.")
    return gib


def _outside(output_folders: list[Path]) -> Path:
    if any(DEFAULT_FOLDER.resolve().is_relative_to(folder) for folder in output_folders):
        return Path(tempfile.mkdtemp(prefix="rehearsal-"))
    return DEFAULT_FOLDER


def _death(status: int) -> str:
    how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    return (
        f"The job {how} before it could report. The emulator keeps each core's tensors in this machine's memory. "
        "If that ran out, `neuron-hf rehearse --shapes-only` sizes the job without it."
    )


def tail(log: Path, job: jobs.Job) -> str:
    return Redactor(job)("\n".join(log.read_text(errors="replace").splitlines()[1:][-_LOG_LINES:]))


def _say(message: str) -> None:
    print(wording.printable(message), file=sys.stderr, flush=True)
