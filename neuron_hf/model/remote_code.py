"""Reads a model's remote code for what a check on a few tokens could miss, such as state or a threshold on the length.

Code with none of that is treated as Transformers' own is. Any other runs on the caller's own shapes.
"""

import ast
import builtins
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

PACKAGE = "transformers_modules."
_LIBRARIES = {"torch", "transformers", "math", "functools", "itertools", "collections", "typing", "logging", "warnings"}
_CONSTANTS = (type(None), bool, int, float, str, tuple, frozenset)
# These may set attributes and compare sizes.
_SETTING_UP = {"__init__", "_init_weights", "reset_parameters", "set_input_embeddings", "set_output_embeddings"}
_REACHING_OUT = {"print", "open", "input", "exec", "eval", "globals", "breakpoint", "from_pretrained", "distributed"}
_UNSEEN = {"setattr", "vars", "register_buffer", "register_hook"}
_BOUNDS = {"min", "max"}  # as built-in functions, a threshold by another name
_OF_GRADIENTS = {"detach", "data", "no_grad"}  # they change no value, and our head does not run the model's own code
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop"}
_SIZES = {"shape", "size", "numel", "len"}
_SHAPING = {"view", "reshape", "expand", "repeat", "unflatten", "split", "narrow", "pad", "arange", "ValueError"}
_SHAPING |= {prefix + name for prefix in ("", "new_") for name in ("zeros", "ones", "empty")}
_FEW = 8  # the checks run more tokens than this

_obstacles: dict[tuple[str, object], str | None] = {}


def obstacle(module_name: str) -> str | None:
    """The first line of a remote module that stands in the way, with its number."""
    module: Any = sys.modules.get(module_name)
    if (key := (module_name, getattr(module, "__transformers_module_hash__", None))) not in _obstacles:
        _obstacles[key] = "it imports itself"
        try:
            source = inspect.getsource(module)
        except (TypeError, OSError):
            _obstacles[key] = "its source is not at hand"
        else:
            line = min(_doubtful_lines(ast.parse(source), vars(module)), default=0)
            _obstacles[key] = f"line {line} is `{source.splitlines()[line - 1].strip():.100}`" if line else None
    return _obstacles[key]


def _doubtful_lines(tree: ast.Module, namespace: dict[str, object]) -> Iterator[int]:
    imports = [
        x for x in ast.walk(tree) if isinstance(x, ast.ImportFrom) and not x.level and _is_library(x.module or "")
    ]
    imported = {alias.asname or alias.name for node in imports for alias in node.names}
    imported |= {x.name for x in tree.body if isinstance(x, ast.FunctionDef)}  # read here, whatever wraps them
    parts = [x for x in tree.body if isinstance(x, ast.ClassDef) and _is_a_part(namespace.get(x.name))]
    in_parts = {node for part in parts for node in part.body}
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        unseen = _UNSEEN if function in in_parts else _UNSEEN | _OF_GRADIENTS
        own = imported | {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        if function.name not in _SETTING_UP:
            yield from _uses_of_sizes(nodes)
        for node in nodes:
            name = node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None
            is_global = isinstance(node, ast.Name) and name not in own
            is_doubtful = isinstance(node, ast.Global | ast.Nonlocal | ast.Import | ast.ImportFrom)
            is_doubtful |= is_global and not _is_plain(namespace.get(name or "", builtins), namespace["__name__"])
            if is_global or isinstance(node, ast.Attribute):
                is_unseen = name in unseen or (is_global and name in _BOUNDS)
                is_doubtful |= name in _REACHING_OUT or (is_unseen and function.name not in _SETTING_UP)
            if is_doubtful or (function.name not in _SETTING_UP and (_keeps_state(node) or _is_threshold(node))):
                yield node.lineno  # type: ignore[attr-defined]


def _uses_of_sizes(nodes: list[ast.AST]) -> Iterator[int]:
    """A packed row has another length than the batch, so a size may shape a tensor, and do nothing else."""
    names: set[str] = set()

    def is_size(node: object) -> bool:
        match node:
            case ast.Attribute(attr="shape", value=tensor):
                return not isinstance(tensor, ast.Attribute)  # which is a weight
            case ast.Call(func=ast.Attribute(attr="max" | "amax", value=ast.Name(id=name))):
                return "position" in name
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
                return name in _SIZES
            case ast.Name(id=name, ctx=ast.Load()):
                return name in names
            case ast.BinOp() | ast.UnaryOp() | ast.Tuple() | ast.List() | ast.Starred() | ast.IfExp() | ast.keyword():
                return any(map(is_size, ast.iter_child_nodes(node)))
        return isinstance(node, ast.Subscript) and is_size(node.value)

    for node in [x for x in nodes if isinstance(x, ast.Assign)] * 2:  # twice, for a loop
        if is_size(node.value):
            names |= {x.id for target in node.targets for x in ast.walk(target) if isinstance(x, ast.Name)}
    for parent in nodes:
        for size in filter(is_size, ast.iter_child_nodes(parent)) if not is_size(parent) else ():
            match parent:
                case ast.Assign() | ast.Slice() | ast.Subscript() | ast.FormattedValue():
                    continue
                case ast.Compare() if not isinstance(size, ast.BinOp):  # with what, is judged apart
                    continue
                case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) if name in _SHAPING:
                    continue
            yield size.lineno  # type: ignore[attr-defined]


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES and "distributed" not in module_name


def _is_a_part(cls: object) -> bool:
    """Of a model, and not a whole one."""
    return isinstance(cls, type) and issubclass(cls, nn.Module) and not hasattr(cls, "from_pretrained")


def _keeps_state(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(value=ast.Attribute(), ctx=ast.Store()):
            return True
        case ast.Attribute(value=ast.Attribute(), attr=name):
            return name in _MUTATORS
    return False


def _is_threshold(node: ast.AST) -> bool:
    if not isinstance(node, ast.Compare) or not any(type(x) in (ast.Lt, ast.LtE, ast.Gt, ast.GtE) for x in node.ops):
        return False
    numbers = [x.value for x in (node.left, *node.comparators) if isinstance(x, ast.Constant)]
    return not any(isinstance(number, int | float) and number <= _FEW for number in numbers)


def _is_plain(value: object, module_name: object) -> bool:
    if value is builtins or type(value) in _CONSTANTS:
        return True
    home = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None) or ""
    if not home.startswith(PACKAGE):
        return _is_library(home)
    is_code = issubclass(value, nn.Module | dict) if isinstance(value, type) else inspect.isfunction(value)
    return is_code and (home == module_name or obstacle(home) is None)
