"""Applies each adapter as soon as its target module has been imported.

An adapter is a module of this package with `needed(module) -> bool` and `apply(module, undo)`.
"""

import contextlib
import functools
import importlib
from types import ModuleType
from typing import Literal, NamedTuple

import wrapt

from neuron_hf import backend, log, settings

# Adapter name: the upstream modules that it patches. Adapters of one module apply in this order.
ADAPTERS: dict[str, tuple[str, ...]] = {}


class Outcome(NamedTuple):
    state: Literal["applied", "not needed", "disabled", "failed"]
    reason: str = ""


outcomes: dict[tuple[str, str], Outcome] = {}  # by adapter and target
_undo = contextlib.ExitStack()


def watch_imports() -> None:
    for name, targets in ADAPTERS.items():
        for target in targets:
            wrapt.register_post_import_hook(functools.partial(_apply, name), target)


def usable(name: str) -> bool:
    """False if the adapter is turned off, or failed on any target imported so far."""
    if name in settings.disabled_adapters(set(ADAPTERS)):
        return False
    return not any(adapter == name and outcome.state == "failed" for (adapter, _), outcome in outcomes.items())


def undo_all() -> None:
    _undo.close()
    outcomes.clear()


def _apply(name: str, module: ModuleType) -> None:
    if backend.available():
        outcomes[name, module.__name__] = _attempt(name, module)


def _attempt(name: str, module: ModuleType) -> Outcome:
    if name in settings.disabled_adapters(set(ADAPTERS)):
        return Outcome("disabled", "NEURON_HF_DISABLE")
    try:
        adapter = importlib.import_module(f"{__package__}.{name}")
        if not adapter.needed(module):
            return Outcome("not needed")
        with contextlib.ExitStack() as undo:
            adapter.apply(module, undo)
            _undo.enter_context(undo.pop_all())
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        log.warn_once(f"the adapter `{name}` does not fit this release of {module.__name__} and is off ({reason})")
        return Outcome("failed", reason)
    return Outcome("applied")
