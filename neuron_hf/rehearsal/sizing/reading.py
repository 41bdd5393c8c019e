"""Reads a recipe's data for a job that is not run: local files in full, and the first rows of what is on the Hub."""

import dataclasses
import itertools
import os
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

from neuron_hf import files
from neuron_hf.errors import UsageError
from neuron_hf.recipes import catalog, data, rows
from neuron_hf.recipes.catalog import Recipe
from neuron_hf.recipes.declared import CUTTING
from neuron_hf.rehearsal import survey
from neuron_hf.rehearsal.sizing.results import Reading

_DEFAULT_LENGTH = 1024  # TRL's, in every trainer that has `max_length`
_FIRST_ROWS = 512


def is_local(recipe: Recipe) -> bool:
    """Whether it names a file or a folder, which need not exist."""
    parts = recipe.arguments.get("datasets") or [{"path": recipe.arguments["dataset_name"]}]
    return all(_is_path(part["path"]) or part["path"] in rows.FORMATS.values() for part in parts)


def _is_path(name: str) -> bool:
    is_no_hub_name = name.startswith(("/", ".", "~")) or name.count("/") > 1
    return is_no_hub_name or os.path.exists(name) or rows.format_of(Path(name)) is not None


def read(recipe: Recipe) -> Reading:
    try:
        found, total = _sample(recipe)
    except UsageError:
        tasks = [catalog.part("task", name) for name in catalog.names(catalog.PARTS["task"])]
        if (name := recipe.arguments.get("dataset_name")) not in {task.get("dataset_name", "") for task in tasks}:
            raise
        return Reading(doubts=(f"{name} could not be read from the Hub",))  # its name is right, so we are offline
    if not found:
        return Reading(total, doubts=("the lengths of rows with images or sound are not read",))
    tokenizer, name = _tokenizer(recipe), recipe.arguments["model_name_or_path"]
    if tokenizer is not None and not tokenizer.chat_template and trl.is_conversational(found[0]):
        if not recipe.arguments.get("chat_template_path"):
            fix = "Use an instruction-tuned model, or rows of plain text"
            raise UsageError(f"the rows are chats, and the tokenizer of {name} has no chat template. {fix}")
        tokenizer = None
    settings = {"max_length": _DEFAULT_LENGTH if recipe.trainer in CUTTING else None} | recipe.arguments
    return Reading(total, survey.of(found, total, recipe.trainer, settings, tokenizer))


def _sample(recipe: Recipe) -> tuple[list[survey.Row], int | None]:
    given, split = recipe.arguments, recipe.arguments.get("dataset_train_split", "train")
    if is_local(recipe):
        changes: dict[str, object] = {"dataset_streaming": False, "streaming": False}
    else:
        changes = {"dataset_streaming": True, "streaming": True, "dataset_train_split": split.partition("[")[0]}
        if given.get("test_split_size") or "[" in given.get("dataset_test_split", ""):  # a stream cannot be split
            changes |= {"test_split_size": None, "eval_strategy": "no", "eval_on_start": False}
    train = data.load(dataclasses.replace(recipe, arguments=given | changes))["train"]
    is_skipped = survey.has_media(train.column_names)
    if isinstance(train, datasets.Dataset):
        return [] if is_skipped else survey.sample(train), len(train)
    known = train.info.splits.get(split) if train.info.splits and not given.get("datasets") else None
    try:
        return [] if is_skipped else list(itertools.islice(train, _FIRST_ROWS)), (known and known.num_examples) or None
    except OSError as error:
        raise UsageError(f"cannot read the first rows of the data: {error}") from error


def _tokenizer(recipe: Recipe) -> Any:
    """None for a gated model, and for a folder that holds only a config."""
    name = recipe.arguments["model_name_or_path"]
    if files.lacks_a_tokenizer(name):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(name, revision=recipe.arguments.get("model_revision"))
    except (OSError, ValueError):
        return None
