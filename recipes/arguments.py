"""The names and types of TRL's arguments, and the conversion of a recipe's values to them.

They are read from the installed source, since importing TRL takes many seconds and a login node may have no torch.
"""

import ast
import functools
import importlib.util
import math
import re
from pathlib import Path
from typing import Any

from neuron_hf.errors import UsageError
from neuron_hf.recipes.safe_yaml import NULLS, Entry, Plain, infer, number
from neuron_hf.recipes.spelling import quote

_SHARED = [
    "transformers/training_args.py:TrainingArguments",
    "trl/trainer/base_config.py:_BaseConfig",
    "trl/trainer/model_config.py:ModelConfig",
    "trl/scripts/utils.py:ScriptArguments",
    "trl/scripts/utils.py:DatasetMixtureConfig",
]
TRAINERS = {
    "sft": ["trl/trainer/sft_config.py:SFTConfig"],
    "dpo": ["trl/trainer/dpo_config.py:DPOConfig"],
    "grpo": ["trl/trainer/grpo_config.py:GRPOConfig", "trl/scripts/grpo.py:GRPOScriptArguments"],
}
_WORDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text", "None": "null"}
_WORDS |= {"list": "a list", "dict": "a mapping"}
# Declared as text for the sake of argparse, and read as a flag too.
_ALSO_FLAGS = ("resume_from_checkpoint", "fsdp", "scale_rewards")
_NO_FIT = object()


def declared(trainer: str) -> dict[str, str] | None:
    """Each argument's annotation, or None if TRL is absent or laid out otherwise. The runner checks again."""
    classes = [_fields(place) for place in _SHARED + TRAINERS[trainer]]
    return {name: kind for fields in classes for name, kind in fields.items()} if all(classes) else None


@functools.cache
def _fields(place: str) -> dict[str, str]:
    package, file, name = place.replace("/", ":", 1).split(":")
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None or not (path := Path(spec.origin).parent / file).is_file():
        return {}
    classes = [node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef)]
    lines = [line for node in classes if node.name == name for line in node.body if isinstance(line, ast.AnnAssign)]
    return {ast.unparse(line.target): ast.unparse(line.annotation) for line in lines}


def convert(entry: Entry, annotation: str) -> Any:
    kinds = re.split(r" \| (?![^\[]*\])", annotation.replace("Literal[False]", "bool"))
    kinds += ["bool"] * (entry.key in _ALSO_FLAGS)
    if entry.key.endswith("_strategy") and isinstance(entry.value, Plain) and entry.value == "false":
        return "no"  # what a YAML 1.1 tool makes of `no`
    # Text comes last, so that `128` is a number wherever it may be one.
    for kind in sorted(kinds, key=lambda kind: kind == "str"):
        if (value := _fit(entry.value, kind, kinds)) is not _NO_FIT:
            return value
    wanted = " or ".join(word for kind in kinds if (word := _WORDS.get(kind.partition("[")[0])))
    raise UsageError(f"{entry.where}: {entry.key} must be {wanted or annotation}, not {quote(entry.value)}")


def guess(entry: Entry) -> Any:
    """For a key whose type is not known."""
    return convert(entry, "str") if entry.key.endswith("_strategy") else infer(entry.value)


def _fit(value: Any, kind: str, choices: list[str]) -> Any:
    is_null = isinstance(value, Plain) and value in NULLS
    if kind == "None" or is_null:
        return None if kind == "None" and is_null else _NO_FIT
    if kind.startswith("dict"):
        return infer(value) if isinstance(value, dict) else _NO_FIT
    if kind.startswith("list["):
        if not isinstance(value, list) and "str" in choices:
            return _NO_FIT
        inner = kind[len("list[") : -1]
        items = [_fit(item, inner, [inner]) for item in (value if isinstance(value, list) else [value])]
        return _NO_FIT if _NO_FIT in items else items
    if kind not in _WORDS:  # an enumeration or a class: TRL checks it
        return _NO_FIT if "str" in choices else infer(value)
    if not isinstance(value, str):
        return _NO_FIT
    if kind == "str":
        return str(value)
    if kind == "bool":
        return found if isinstance(found := infer(Plain(value)), bool) else _NO_FIT
    amount = number(value.strip())
    if amount is None or not math.isfinite(amount):
        return _NO_FIT
    if kind == "int":
        return int(amount) if amount == int(amount) else _NO_FIT
    return amount
