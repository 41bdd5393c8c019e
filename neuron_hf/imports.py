"""Callbacks that run once a module has been imported in full, whatever the order of imports."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}


def when_imported(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook(module)` now if the module is complete, or else as soon as it is."""
    import wrapt

    # wrapt fires at once for anything in `sys.modules`, even a module that has only got as far as `import torch`.
    after_running_import(name, lambda: wrapt.register_post_import_hook(hook, name))


def after_running_import(name: str, callback: Callable[[], None]) -> None:
    """Call back when the import of `name` that is under way ends, well or badly. With none under way, call back now."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or not getattr(spec, "_initializing", False):
        callback()
        return

    # It is too late to wrap the loader, but importlib's last act is to clear that flag on the spec.
    if name not in _waiting:
        _waiting[name] = []
        spec.__class__ = _watched(type(spec), name)
    _waiting[name].append(callback)


def _watched(spec_class: Any, name: str) -> type:
    class WatchedSpec(spec_class):
        def __setattr__(self, attribute: str, value: Any) -> None:
            super().__setattr__(attribute, value)
            if attribute == "_initializing" and not value:
                self.__class__ = spec_class
                for callback in _waiting.pop(name):
                    callback()

    return WatchedSpec


def submodule_exists(package: ModuleType, name: str) -> bool:
    """Look for a dotted name under an imported top-level package, without importing anything."""
    from importlib.machinery import PathFinder

    folders = list(getattr(package, "__path__", ()))
    for part in name.split(".")[1:]:
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return False
        folders = list(spec.submodule_search_locations or ())
    return True
