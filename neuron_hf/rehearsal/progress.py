"""Signs of life from a child whose output goes to a file. Only our own marks are shown: the rest may be secret."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SECONDS_OF_SILENCE = 15.0
_SECONDS_A_LOOK = 0.5
_PREFIX = "[neuron-hf] stage: "
_MARK = re.compile(rf"{re.escape(_PREFIX)}([\w ,]{{1,80}})\n".encode())


def mark(stage: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"{_PREFIX}{stage}\n", end="", file=sys.stderr, flush=True)


@contextmanager
def following(log: Path, stage: str) -> Iterator[None]:
    """Says each new stage on standard error, and repeats one that lasts."""
    done = threading.Event()
    (thread := threading.Thread(target=_follow, args=(log, stage, done), daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _follow(log: Path, stage: str, done: threading.Event) -> None:
    start = said_at = time.monotonic()
    with log.open("rb") as file:
        while not done.wait(_SECONDS_A_LOOK):
            marks, now = _MARK.findall(file.read()), time.monotonic()
            if marks or now - said_at >= SECONDS_OF_SILENCE:
                stage, said_at = marks[-1].decode() if marks else stage, now
                print(f"{now - start:5.0f} s  {stage}", file=sys.stderr, flush=True)
