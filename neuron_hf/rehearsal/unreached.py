"""The part of a script that follows its training. A rehearsal never runs it, so it is read for names that are wrong."""

import ast
import builtins
import difflib
import linecache
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import NamedTuple

from neuron_hf.monitoring import causes

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class Unreached(NamedTuple):
    after: str  # the line at which the script was stopped
    typos: list[str]


def here() -> Unreached | None:
    """Call it from under the script. None if no statement is left to run."""
    frames, frame = [], sys._getframe().f_back
    while frame is not None:
        if frame.f_globals.get("__name__") == "__main__" and frame.f_globals.get("__spec__") is None:
            frames.append(frame)
        frame = frame.f_back
    skips, typos = False, list[str]()
    for frame in frames:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        later = list(_after(tree, frame.f_lineno))
        skips |= bool(later)
        typos += _typos(tree, later, frame)
    return Unreached(_place(frames[0], frames[0].f_lineno), typos) if skips else None


def _after(node: ast.AST, line: int) -> Iterator[ast.stmt]:
    """The statements that follow the line in each block around it, up to its function."""
    for block in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
        for index, statement in enumerate(block if isinstance(block, list) else ()):
            if statement.lineno <= line <= statement.end_lineno:
                yield from _after(statement, line)
                if not any(_holds(inner, line) for inner in ast.walk(statement) if isinstance(inner, _DEFINITIONS)):
                    yield from block[index + 1 :]  # type: ignore[index]


def _holds(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _typos(tree: ast.Module, later: list[ast.stmt], frame: FrameType) -> Iterator[str]:
    known = vars(builtins) | frame.f_globals | dict(frame.f_locals)
    everywhere, ahead = list(ast.walk(tree)), [node for statement in later for node in ast.walk(statement)]
    bound, rebound = _bound(everywhere), _bound(ahead)
    # An attribute that the script sets, or asks for by name, may be there when it is needed.
    expected = {node.attr for node in everywhere if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    expected |= {node.value for node in everywhere if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    guarded = {id(inner) for node in ahead if isinstance(node, ast.Try) for inner in ast.walk(node)}
    for node in (node for node in ahead if id(node) not in guarded):
        if isinstance(node, ast.Name) and node.id not in known and not {node.id, "*"} & bound:
            yield f"{_place(frame, node.lineno)}: `{node.id}` is not defined{_nearest(node.id, known)}"
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.attr not in expected:
            owner = None if node.value.id in rebound else known.get(node.value.id)
            if owner is not None and _lacks(owner, node.attr):
                missing = f"`{node.value.id}` has no `{node.attr}`"
                yield f"{_place(frame, node.lineno)}: {missing}{_nearest(node.attr, dir(owner))}"


def _lacks(owner: object, name: str) -> bool:
    """No property is run. A module may import the name on demand, and a proxy may have any."""
    if isinstance(owner, ModuleType):
        return not hasattr(owner, name)
    return name not in dir(owner) and not hasattr(type(owner), "__getattr__")


def _bound(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "arg", None), str):
            names |= set() if isinstance(node, ast.keyword) else {name}
    return names


def _nearest(word: str, known: Iterable[str]) -> str:
    return "".join(f"; the nearest is `{name}`" for name in difflib.get_close_matches(word, list(known), n=1))


def _place(frame: FrameType, line: int) -> str:
    return causes.short_line(f"{frame.f_code.co_filename}:{line}")
