"""The shapes-only rehearsal: whether a job fits a core, from its model's config alone.

Importing this loads no torch. The work is done in a child process, on the emulator with shapes-only tensors.
"""

import difflib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from neuron_hf.errors import UsageError
from neuron_hf.recipes import arguments, catalog, safe_yaml, spelling
from neuron_hf.rehearsal import estimates
from neuron_hf.rehearsal.sizing import process
from neuron_hf.rehearsal.sizing.results import Reading, Sizing, Suggestion

__all__ = ["Sizing", "Suggestion", "size"]

PROMPT_KEY = "sizing.prompt_tokens"
DATA_KEY = "sizing.read_data"
MOST_TOKENS = 2**20
MOST_ROWS = 4096
NO_DATA = "none"
_LENGTHS = ("max_length", "max_completion_length")
_COUNTS = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")


def size(
    word: str,
    overrides: Sequence[str] = (),
    reads_data: bool = False,
    prices: estimates.Prices | None = None,
    known: Reading | None = None,
) -> Sizing:
    """`word` is a recipe, or a model's name or folder. `overrides` are a recipe's, as `key=value`."""
    prompt_tokens, may_read, overrides = _own_overrides(overrides)
    with tempfile.TemporaryDirectory(prefix="neuron-hf-sizing-") as scratch:
        source = word if catalog.is_recipe(word) else _recipe_for_model(word, Path(scratch))
        recipe = catalog.resolve(source, overrides)
        _check_sizes(recipe)
        if not (known or (reads_data and may_read and recipe.arguments.get("dataset_name") != NO_DATA)):
            known = Reading()
        return process.call("size", recipe, source, overrides, prompt_tokens, known, prices)


def _own_overrides(overrides: Sequence[str]) -> tuple[int | None, bool, list[str]]:
    tokens, reads_data, rest = None, True, []
    for word in overrides:
        key, _, value = word.lstrip("-").partition("=")
        if not key.startswith("sizing."):
            rest.append(word)
        elif key.replace("-", "_") == DATA_KEY:
            reads_data = arguments.convert(safe_yaml.read_override(word), "bool")
        elif key.replace("-", "_") != PROMPT_KEY:
            raise spelling.unknown("command line", "key", key, [PROMPT_KEY, DATA_KEY])
        elif not (value.isdecimal() and len(value) < 10 and 0 < (tokens := int(value)) <= MOST_TOKENS):
            raise UsageError(f"{PROMPT_KEY} must be a number from 1 to {MOST_TOKENS}, not {spelling.quote(value)}")
    return tokens, reads_data, rest


def _recipe_for_model(word: str, folder: Path) -> str:
    path = Path(os.path.expanduser(word))
    if path.suffix == ".py":
        raise UsageError(f"{word} is a script. Size it with `neuron-hf rehearse --shapes-only {word}`")
    if path.is_file():
        if path.name != "config.json":
            raise UsageError(f"{word} is neither a recipe (.yaml) nor a model's config.json")
        path = path.parent
    elif not path.is_dir() and "/" not in word and difflib.get_close_matches(word, catalog.names()):
        raise spelling.unknown("command line", "recipe", word, catalog.names())
    model = str(path.resolve()) if path.is_dir() else word
    recipe = folder / f"{Path(model).name or 'model'}.yaml"
    keys = {"task": "sft", "model_name_or_path": model, "dataset_name": NO_DATA}
    recipe.write_text(json.dumps(keys, ensure_ascii=False), encoding="utf-8")
    return str(recipe)


def _check_sizes(recipe: catalog.Recipe) -> None:
    """The stand-in data is real, and lives on the host."""
    for key in _COUNTS:
        if (count := recipe.arguments.get(key)) is not None and not 0 < count <= MOST_ROWS:
            raise UsageError(f"{key} is {count}, and only values from 1 to {MOST_ROWS} can be sized")
    for key in _LENGTHS:
        if (length := recipe.arguments.get(key)) is not None and not 2 < length <= MOST_TOKENS:
            raise UsageError(f"{key} is {length}, and only lengths from 3 to {MOST_TOKENS} can be sized")
