"""The one way in which adapters change upstream: wrap an attribute, and remember how to put it back."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_INHERITED = object()


def replace(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    getattr(owner, name)  # a target that has moved must fail here, by name
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    if before is _INHERITED:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, before)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Route calls of a function or plain method to `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    replace(owner, name, wrapped, undo)
