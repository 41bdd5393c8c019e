"""Who wrote a piece of code: one of the libraries that we have read, or anyone else.

`functools.wraps` copies a function's name and `__module__`, so a function is judged by the globals that it runs in.
"""

import functools
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress

from neuron_hf.model import remote_code

LIBRARIES = sys.stdlib_module_names | {
    *("accelerate", "datasets", "huggingface_hub", "kernels", "neuron_hf", "numpy", "peft", "pyarrow", "tokenizers"),
    *("bitsandbytes", "torch", "torch_neuronx", "transformers", "trl", "typing_extensions", "wrapt"),
}
_SHARDING = ("torch.distributed.", "transformers.distributed.")
_WRAPPERS = (types.FunctionType, types.MethodType, functools.partial)

_verdicts: "weakref.WeakKeyDictionary[types.FunctionType, str | None]" = weakref.WeakKeyDictionary()


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in LIBRARIES


def is_model_code(module_name: str) -> bool:
    """Transformers' own, or remote code that does nothing which our checks could miss."""
    if module_name.startswith(remote_code.PACKAGE):
        return remote_code.obstacle(module_name) is None
    return module_name.startswith("transformers.models.")


def home(code: object) -> str:
    """The module in which the outermost part of a function, class or callable object was written."""
    if isinstance(code := _called(code), types.FunctionType):
        return code.__globals__.get("__name__", "")
    return (code if isinstance(code, type) else type(code)).__module__


def declared_home(code: object) -> str:
    """The module that it names as its own, which looks through decorators."""
    return getattr(getattr(code, "func", code), "__module__", None) or ""


def caller(frame: types.FrameType, skipping: tuple[str, ...]) -> types.FrameType:
    """The nearest frame that is in none of these modules."""
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(skipping):
        frame = frame.f_back
    return frame


def serves_sharding(code: object) -> bool:
    return declared_home(code).startswith(_SHARDING)


def foreign(code: object) -> str | None:
    """The name of the first part of a callable, the functions that it wraps included, that no library wrote."""
    if not isinstance(code, types.FunctionType):
        return _search(code)
    if code not in _verdicts:
        _verdicts[code] = _search(code)
    return _verdicts[code]


def uses(code: object, name: str) -> bool:
    """Whether a function, or one that it wraps, looks up this global or attribute."""
    return any(isinstance(part, types.FunctionType) and name in part.__code__.co_names for part in _parts(code, set()))


def first_foreign(members: Iterable[tuple[str, object]]) -> str | None:
    """The name under which foreign code stands among the members of a class, module or object."""
    for name, value in members:
        is_code = callable(value) or isinstance(value, (property, classmethod))
        if is_code and not isinstance(value, type) and foreign(value):
            return name
    return None


def _called(code: object) -> object:
    while isinstance(code, (types.MethodType, functools.partial)):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    return code


def _search(code: object) -> str | None:
    for part in map(_called, _parts(code, set())):
        if not (is_library(home(part)) or is_model_code(home(part))):
            return part.__code__.co_name if isinstance(part, types.FunctionType) else type(part).__name__
    return None


def _parts(code: object, seen: set[int]) -> Iterator[object]:
    if id(code) not in seen:
        seen.add(id(code))
        yield code
        for inner in _wrapped_by(code):
            yield from _parts(inner, seen)


def _wrapped_by(code: object) -> Iterator[object]:
    if isinstance(code, types.MethodType | classmethod | staticmethod):
        yield code.__func__
    elif isinstance(code, property):
        yield code.fget
    elif isinstance(code, functools.partial):
        yield code.func
        yield from (value for value in (*code.args, *code.keywords.values()) if isinstance(value, _WRAPPERS))
    elif isinstance(code, types.FunctionType):
        for cell in code.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                if isinstance(cell.cell_contents, _WRAPPERS):
                    yield cell.cell_contents
    if (inner := getattr(code, "__dict__", {}).get("__wrapped__")) is not None:
        yield inner
