"""What the launcher's tests run, and how they watch it."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support import processes

TOKEN = "hf_madeUpForTheseTests0123456789"
NEURON_HF = [sys.executable, "-m", "neuron_hf"]
HERE = Path(__file__).parent
AWKWARD = [
    "--",
    'it\'s "quoted"',
    "$(touch expanded)",
    "`touch expanded`",
    "$(HF_TOKEN) $HF_TOKEN $$ ${local_rank}",
    "two\nlines\n#SBATCH --nodes=9\nSCRIPT",
    "%j \\ * ; é {output}/inside",
    "",
    "--name",
]


@contextlib.contextmanager
def started(command, log, **variables):
    """Whatever is left of it at the end is killed."""
    with open(log, "ab") as output:
        environment = processes.environment(variables)
        process = psutil.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        yield process
    finally:
        if process.poll() is None:
            for one in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()
            process.wait()


def wait_until(condition, *logs, while_running=None):
    for _ in range(1200):
        if condition():
            return
        if while_running and while_running.poll() is not None:
            break
        time.sleep(0.5)
    raise AssertionError("\n".join(log.read_text() for log in logs if log.exists()))


def shows_token(process):
    return any(TOKEN in " ".join(one.cmdline()) for one in [process, *process.children(recursive=True)])


def files_with_token(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
