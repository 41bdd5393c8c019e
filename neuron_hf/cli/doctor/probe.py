"""Imports what a job would, and notes how it went. It has a process of its own, since an import may crash or hang.

Each note is a JSON list on a line, written at once, so the last one says where a crash came.
"""

import importlib
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from neuron_hf import backend, imports, upstream
from neuron_hf.backend import aws
from neuron_hf.trainer_patches import registry
from neuron_hf.upstream.names import NAMES

IMPORTING, FAILED, DEVICE, REFUSED, CLAIMED, ADAPTER, NAME, DONE = range(8)


def examine(note: Callable[..., None]) -> None:
    if not _imported("torch", note):
        return
    try:
        backend.start()  # inside `import torch`, its errors were kept for later
    except Exception as error:
        return note(REFUSED, str(error))
    is_there = backend.available()
    note(DEVICE, is_there)
    if not is_there:
        return
    device, was_claimed = getattr(sys.modules["torch"], backend.DEVICE), False
    targets = [target for targets in registry.ADAPTERS.values() for target in targets]
    for target in dict.fromkeys(["torch", *targets]):
        if target.partition(".")[0] in sys.modules and upstream.is_yet_to_come(target):
            continue
        _imported(target, note)
        if not was_claimed and (was_claimed := device.is_initialized()):
            note(CLAIMED, target)
    _look_for_names(note)
    for (name, target), outcome in registry.outcomes.items():
        note(ADAPTER, name, target, *outcome)
    _read_settings(note)


def _look_for_names(note: Callable[..., None]) -> None:
    for name in NAMES:
        package = sys.modules.get(name.module.partition(".")[0])
        if package is None or (package.__name__ == aws.PACKAGE and not imports.submodule_exists(package, name.module)):
            continue  # it has failed to import, or is the emulator's
        if upstream.is_yet_to_come(name.module):
            continue
        try:
            is_missing = upstream.is_missing(name, importlib.import_module(name.module))
        except ImportError:
            is_missing = True
        note(NAME, str(name), name.needed_by, is_missing)


def _imported(module: str, note: Callable[..., None]) -> bool:
    note(IMPORTING, module)
    try:
        importlib.import_module(module)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # torch and Transformers wrap the error that tells
            cause = cause.__cause__
        note(FAILED, module, f"{type(cause).__name__}: {cause}")
        return False
    return True


def _read_settings(note: Callable[..., None]) -> None:
    from neuron_hf.monitoring.profiling import chosen_steps
    from neuron_hf.training.head.nki import chosen_statistics

    for read in (chosen_statistics, chosen_steps):
        try:
            read()
        except (ValueError, RuntimeError) as error:
            note(REFUSED, str(error))


def _write(path: str, *values: Any) -> None:
    with open(path, "a") as file:
        print(json.dumps(values), file=file)


if __name__ == "__main__":
    examine(partial(_write, sys.argv[1]))
    _write(sys.argv[1], DONE)
