"""Checks that the private names which we use are still where `names` says. It imports no library by itself."""

import functools
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType

from neuron_hf import imports
from neuron_hf.upstream.names import RECENT_MODULES, Name


def is_yet_to_come(module: str) -> bool:
    """Whether this release lacks a module that only recent ones have. Its library has been imported."""
    if module not in RECENT_MODULES:
        return False
    return not imports.submodule_exists(sys.modules[module.partition(".")[0]], module)


def is_missing(name: Name, module: ModuleType) -> bool:
    """False, too, in a release that is known not to have it."""
    if name.releases:
        from packaging.specifiers import SpecifierSet

        version = sys.modules[name.module.partition(".")[0]].__version__
        if not SpecifierSet(name.releases).contains(version, prereleases=True):
            return False
    if name.owner is None:
        return name.name not in _words_of(module)
    try:
        functools.reduce(getattr, filter(None, [*name.owner.split("."), name.name]), module)
    except AttributeError:
        return bool(name.owner) or not imports.submodule_exists(module, f".{name.name}")
    return False


@functools.cache
def _words_of(module: ModuleType) -> frozenset[str]:
    """The names and strings in its code. An attribute of instances shows nowhere else without making one."""
    return frozenset(_words(module.__spec__.loader.get_code(module.__name__)))  # type: ignore[union-attr]


def _words(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from constant.co_names
        yield from _words(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from _words(part)
