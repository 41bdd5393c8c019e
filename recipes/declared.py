"""The arguments that TRL's parsers declare, with their types and choices.

Importing TRL takes seconds and loads torch, which must wait for a recipe's `env`. So a child process runs this file to
ask the parsers, and its answer is kept until TRL or Transformers changes.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from neuron_hf import files
from neuron_hf.errors import UsageError

TRAINERS = {
    "sft": "SFTTrainer",
    "dpo": "DPOTrainer",
    "kto": "KTOTrainer",
    "reward": "RewardTrainer",
    "grpo": "GRPOTrainer",
    "rloo": "RLOOTrainer",
    "distillation": "DistillationTrainer",
}
CUTTING = ("sft", "dpo", "kto", "reward")  # these have a `max_length`
REWARDED = ("grpo", "rloo")
DATASET = "DatasetConfig"  # one item of `datasets`


class Argument(NamedTuple):
    annotation: str  # such as "int | None"
    choices: Sequence[str] = ()


@functools.cache
def arguments(owner: str) -> dict[str, Argument]:
    """`owner` is one of `TRAINERS`, or `DATASET`."""
    return {name: Argument(*argument) for name, argument in _table()[owner].items()}


@functools.cache
def _table() -> dict[str, dict[str, tuple[str, list[str]]]]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    path = cache / "neuron-hf" / "arguments" / f"{_fingerprint()}.json"
    # The ranks of a node start together, and one of them asks. A cache that cannot be written only costs time.
    with contextlib.suppress(OSError), filelock.FileLock(path.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        with files.replacing(path) as file:
            file.write(_ask_trl())
        return json.loads(path.read_bytes())
    return json.loads(_ask_trl())


def _fingerprint() -> str:
    """It covers this file, and so the format of the answer."""
    sources = []
    for package, pattern in {"trl": "**/*.py", "transformers": "*.py"}.items():
        if (spec := importlib.util.find_spec(package)) is None or spec.origin is None:
            raise UsageError(f"a recipe is checked against TRL's arguments, and {package} is not installed; install it")
        sources += sorted(Path(spec.origin).parent.glob(pattern))
    stamps = [(str(path), path.stat().st_mtime_ns) for path in sources]
    return hashlib.sha256(repr(stamps).encode() + Path(__file__).read_bytes()).hexdigest()[:16]


@functools.cache
def _ask_trl() -> bytes:
    # The child imports what this process would, and opens no device.
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    done = subprocess.run([sys.executable, "-P", "-m", __name__], env=os.environ | variables, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(f"cannot import TRL to check the recipe: {cause}. `neuron-hf doctor` checks the set-up")
    return done.stdout.splitlines()[-1]


def _describe(*classes: type) -> dict[str, Argument]:
    from transformers.integrations import INTEGRATION_TO_CALLBACK

    described = {}
    for cls in classes:
        hints = typing.get_type_hints(cls)
        for field in filter(lambda field: field.init, dataclasses.fields(cls)):
            kinds = _members(hints[field.name])
            choices = [member.value for kind in kinds if isinstance(kind, enum.EnumMeta) for member in kind]  # type: ignore[var-annotated]
            choices += field.metadata.get("choices", [])
            if field.name == "report_to":
                choices = ["none", "all", *INTEGRATION_TO_CALLBACK]
            described[field.name] = Argument(" | ".join(dict.fromkeys(map(_name, kinds))), choices)
    return described


def _members(hint: object) -> tuple[object, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _name(kind: object) -> str:
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is list:
        return f"list[{_name(inner[0]) if inner else 'object'}]"
    if origin is typing.Literal:
        return _name(type(inner[0]))
    if isinstance(origin, enum.EnumMeta):
        return "str"
    return "None" if origin is types.NoneType else getattr(origin, "__name__", "object")


def _main() -> None:
    from trl.scripts.utils import DatasetConfig

    parsers = {trainer: importlib.import_module(f"trl.scripts.{trainer}").make_parser() for trainer in TRAINERS}
    table = {trainer: _describe(*parser.dataclass_types) for trainer, parser in parsers.items()}
    print(json.dumps(table | {DATASET: _describe(DatasetConfig)}))


if __name__ == "__main__":
    _main()
