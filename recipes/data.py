"""A recipe's data, from the Hub or from local files: checked, mapped to TRL's columns, and split."""

import dataclasses
from pathlib import Path
from typing import Any

import datasets

from neuron_hf.errors import UsageError
from neuron_hf.recipes import columns, local_data, rows
from neuron_hf.recipes.catalog import Recipe
from neuron_hf.recipes.spelling import quote, unknown

DEFAULT_SEED = 42  # of TrainingArguments


def load(recipe: Recipe) -> dict[str, Any]:
    """The "train" split, and the "test" split if the run evaluates."""
    given = recipe.arguments
    evaluates = given.get("eval_strategy", "no") != "no" or given.get("eval_on_start")
    held_out = given.get("test_split_size")
    if given.get("datasets"):
        splits = {"train": _mixture(recipe)}
    else:
        splits = {"train": _split(recipe, given.get("dataset_train_split", "train"))}
    if held_out:
        seed = given.get("seed", DEFAULT_SEED) if given.get("data_seed") is None else given["data_seed"]
        splits = _hold_out(splits["train"], held_out, seed)
    elif evaluates and given.get("datasets"):
        raise UsageError("a mixture has no split to evaluate on; set `test_split_size`, or `eval_strategy=no`")
    elif evaluates:
        splits["test"] = _split(recipe, given.get("dataset_test_split", "test"))
    return {name: _mapped(recipe, split) for name, split in splits.items() if name == "train" or evaluates}


def write(recipe: Recipe, folder: Path) -> None:
    """As Parquet files that `load_dataset(folder)` reads back."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is in use; give a new or empty folder")
    splits = load(recipe)
    if isinstance(splits["train"], datasets.IterableDataset):
        raise UsageError("a stream cannot be written out; turn streaming off")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, split in splits.items():
            split.to_parquet(folder / f"{name}.parquet")
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error}") from None


def _checker(recipe: Recipe) -> columns.Checker:
    return columns.Checker(recipe.trainer, recipe.arguments.get("dataset_text_field", "text"), recipe.dataset_columns)


def _split(recipe: Recipe, split: str) -> Any:
    given = recipe.arguments
    name, streaming = given["dataset_name"], given.get("dataset_streaming", False)
    if (files := local_data.files_by_split(name)) is None:
        try:
            return datasets.load_dataset(name, given.get("dataset_config"), split=split, streaming=streaming)
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise UsageError(f"cannot load the dataset {name!r}: {error.__cause__ or error}") from error
    if split not in files:
        fix = "to evaluate on a part of the training rows set `test_split_size`, or else `eval_strategy=no`"
        raise UsageError(f"{name} has no split {quote(split)}, only {', '.join(files)}; {fix}")
    dataset = local_data.load(files[split], _checker(recipe))
    return dataset.to_iterable_dataset() if streaming else dataset


def _mixture(recipe: Recipe) -> Any:
    """TRL mixes. Local files reach it as the Arrow files that checking them leaves."""
    from trl.scripts.utils import DatasetConfig, DatasetMixtureConfig, get_dataset

    known = [field.name for field in dataclasses.fields(DatasetConfig)]
    parts = []
    for part in recipe.arguments["datasets"]:
        if not isinstance(part, dict) or not isinstance(part.get("path"), str):
            raise UsageError(f"each of `datasets` needs a `path`, which {quote(part)} lacks")
        if stray := [key for key in part if key not in known]:
            raise unknown("datasets", "key", stray[0], known)
        if files := _local_files(part):
            cached = [file["filename"] for file in local_data.load(files, _checker(recipe)).cache_files]
            part = part | {"path": "arrow", "data_files": cached, "split": "train"}
        parts.append(part)
    try:
        return get_dataset(DatasetMixtureConfig(parts, recipe.arguments.get("streaming", False)))["train"]
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UsageError(f"cannot load `datasets`: {error.__cause__ or error}") from error


def _local_files(part: dict[str, Any]) -> list[Path]:
    names = part.get("data_files") if part["path"] in rows.FORMATS.values() else part["path"]
    split = part.get("split", "train")
    if isinstance(names, dict):
        names, split = names.get(split), "train"
    names = [names] if isinstance(names, str) else names
    if not names or part.get("data_dir") or any("://" in str(name) for name in names):
        return []
    found = [(local_data.files_by_split(str(name)) or {}).get(split, []) for name in names]
    return [file for files in found for file in files] if all(found) else []


def _hold_out(dataset: Any, size: float, seed: int) -> dict[str, Any]:
    if isinstance(dataset, datasets.IterableDataset):
        raise UsageError("`test_split_size` cannot split a stream; name a `dataset_test_split`")
    try:
        count_or_share = int(size) if size >= 1 and size == int(size) else size
        return dict(dataset.train_test_split(test_size=count_or_share, seed=seed))
    except ValueError as error:
        raise UsageError(f"`test_split_size` is {size}, and the data has {len(dataset)} rows: {error}") from None


def _mapped(recipe: Recipe, dataset: Any) -> Any:
    source = recipe.arguments.get("dataset_name") or "datasets"
    names = dataset.column_names or list(next(iter(dataset)))
    checker = _checker(recipe)
    checker.settle(source, names)
    if not (mapping := checker.columns):
        return dataset
    return dataset.map(
        lambda row, index: columns.apply(f"{source}, row {index + 1}", row, mapping),
        with_indices=True,
        remove_columns=names,
    )
