"""The record of what the device was asked to do: programs, syncs, fallbacks, and the source line behind each."""

import collections
import contextlib
import dataclasses
import hashlib
import os
import sys
import threading
from types import FrameType

import torch

from neuron_hf.backend import Counters, Program, Source
from neuron_hf.backend.emulator import disk_cache
from neuron_hf.backend.emulator.native import core

FALLBACK = "fallback: "  # starts the reason of a sync that is one
_COMPILER_SETTINGS = ("NEURON_CC_FLAGS", "NEURON_COMPILER_OPT_LEVEL", "NEURON_LOGICAL_NC_CONFIG")
_NOT_THE_CAUSE = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    "<frozen",
    "<eval_with_key",
)


@dataclasses.dataclass
class Entry:
    kind: str
    name: str
    signature: str
    digest: str
    from_disk: bool
    source: str | None
    work: dict[str, int] = dataclasses.field(default_factory=dict)  # of one launch
    nodes: int = 0

    @property
    def counter(self) -> str:
        return f"launches/{self.digest}"


entries: dict[str, Entry] = {}
op_names: set[str] = set()
fallback_names: set[str] = set()
_flop_counters: set[str] = set()
_sources: collections.Counter[tuple[str, str, str]] = collections.Counter()
_lock = threading.RLock()
_recording = False


def program(kind: str, name: str, signature: str) -> Entry:
    """The entry of a program, which is compiled, or loaded from disk, if this process has not met it."""
    settings = [os.environ.get(variable) for variable in _COMPILER_SETTINGS]
    digest = hashlib.sha256(repr((name, signature, settings)).encode()).hexdigest()[:32]
    with _lock:
        if digest not in entries:
            entry = entries[digest] = Entry(
                kind, name, signature, digest, disk_cache.holds(digest), _note("compile", name)
            )
            core.add("programs", 1)
            core.add("graphs", int(kind == "graph"))
            core.add("disk_hits", int(entry.from_disk))
        return entries[digest]


def launch(entry: Entry) -> None:
    core.add("launches", 1)
    core.add(entry.counter, 1)


def executed(op: str) -> str:
    """The counter of an op's runs on the device, whatever the shapes."""
    op_names.add(op)
    return f"executed/{op}"


def flops_counter(dtype: str) -> str:
    _flop_counters.add(name := f"flops/{dtype}")
    return name


def work_so_far() -> dict[str, int]:
    return {name: core.read(name) for name in ("moved_bytes", *_flop_counters)}


def on_sync(reason: str) -> None:
    core.add("syncs", 1)
    _note("sync", reason)
    if reason.startswith(FALLBACK):
        fallback_names.add(op := reason.removeprefix(FALLBACK))
        _note("fallback", op)


def counters() -> Counters:
    return Counters(*map(core.read, Counters._fields))


def programs() -> list[Program]:
    with _lock:
        return [_public(entry) for entry in entries.values()]


def record_sources(enabled: bool) -> None:
    global _recording
    _recording = enabled


def sources() -> list[Source]:
    with _lock:
        return [Source(*key, times) for key, times in _sources.most_common()]


def _public(entry: Entry) -> Program:
    flops = {name.removeprefix("flops/"): n for name, n in entry.work.items() if name.startswith("flops/") and n}
    launches, moved = core.read(entry.counter), entry.work.get("moved_bytes", 0)
    return Program(
        entry.kind, entry.name, entry.signature, launches, flops, moved, entry.from_disk, entry.source, entry.nodes
    )


def _note(event: str, what: str) -> str | None:
    if not _recording:
        return None
    # Autograd's own thread has no caller in Python, so its ops go to the line that the main thread waits at.
    line = _cause(sys._getframe()) or _cause(sys._current_frames().get(threading.main_thread().ident or 0)) or "unknown"
    with _lock:
        _sources[event, what, line] += 1
    return line


def _cause(frame: FrameType | None) -> str | None:
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith(_NOT_THE_CAUSE) and path != contextlib.__file__:
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return None
