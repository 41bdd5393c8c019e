"""A recipe's data, from the Hub or from local files: checked, mapped to TRL's columns, and split."""

import itertools
import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import datasets

from neuron_hf.errors import UsageError
from neuron_hf.recipes import columns, data_files, local_data, rows
from neuron_hf.recipes.catalog import Recipe
from neuron_hf.recipes.spelling import quote

Data: TypeAlias = datasets.Dataset | datasets.IterableDataset
DEFAULT_SEED = 42  # of TrainingArguments


def load(recipe: Recipe) -> dict[str, Data]:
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
        raise UsageError(f"a mixture has no split to evaluate on; set `test_split_size`, or {_no_evaluation(recipe)}")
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


def check_trl_reads_alike(recipe: Recipe, part: dict[str, Any]) -> None:
    """`part` is a source of rows in a config printed for TRL, which reads local text files by its own rules."""
    files, split = _local_files(part), part.get("split", "train")
    if not files or all(rows.format_of(file) == "parquet" for some in files.splits.values() for file in some):
        return
    source = {key: part.get(key) for key in ("path", "name", "data_dir", "data_files")}
    ours = _load(part["path"], _as_arrow(recipe, part["path"], files, split), split)
    used = list(filter(_checker(recipe).may_use, ours.column_names))
    try:
        theirs = datasets.load_dataset(**source, split=split)
        pairs = enumerate(itertools.zip_longest(ours.select_columns(used), theirs.select_columns(used)), 1)
        fault = next((f"row {number} as {quote(other)}" for number, (row, other) in pairs if row != other), None)
    except (OSError, ValueError, TypeError, datasets.exceptions.DatasetsError) as error:
        fault = f"no rows ({quote(str(error.__cause__ or error))})"
    if fault:
        name = part.get("data_files") or part["path"]
        raise UsageError(f"from {name}, TRL's own reader would read {fault}; add --data FOLDER to write the rows out")


def _no_evaluation(recipe: Recipe) -> str:
    """The overrides that are still needed to turn it off."""
    given = recipe.arguments
    is_on = {"eval_strategy=no": given.get("eval_strategy", "no") != "no"}
    is_on["eval_on_start=false"] = given.get("eval_on_start")
    return f"`{' '.join(override for override in is_on if is_on[override])}`"


def _checker(recipe: Recipe) -> columns.Checker:
    return columns.Checker(recipe.trainer, recipe.arguments.get("dataset_text_field", "text"), recipe.dataset_columns)


def _split(recipe: Recipe, split: str) -> Data:
    given = recipe.arguments
    name, config, streaming = given["dataset_name"], given.get("dataset_config"), given.get("dataset_streaming", False)
    source = {"path": name, "name": config}
    if files := data_files.by_split(name, config):
        if split in files.splits:
            dataset = local_data.load(files.splits[split], _checker(recipe), files.types)
            return dataset.to_iterable_dataset() if streaming else dataset
        source = _as_arrow(recipe, name, files, split)
    return _load(name, source, split, streaming)


def _load(name: str, source: dict[str, object], split: str, streaming: bool = False) -> Data:
    try:
        return datasets.load_dataset(**source, split=split, streaming=streaming)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UsageError(f"cannot load the dataset {name!r}: {error.__cause__ or error}") from error


def _as_arrow(recipe: Recipe, name: str, files: data_files.Source, split: str) -> dict[str, object]:
    """Arguments of `load_dataset` for the Arrow files that checking leaves. `split` may be `train[:10%]+test`."""
    cached = {}
    for word in files.splits if split == "all" else re.sub(r"\[.*?\]|\(.*?\)|\s", "", split).split("+"):
        if word not in files.splits:
            fix = f"to evaluate on a part of the training rows set `test_split_size`, or else {_no_evaluation(recipe)}"
            if recipe.arguments.get("datasets") or split == recipe.arguments.get("dataset_train_split", "train"):
                key = "split" if recipe.arguments.get("datasets") else "dataset_train_split"
                fix = f"set `{key}` to the one to train on"
            raise UsageError(f"{name} has no split {quote(word)}, only {', '.join(files.splits)}; {fix}")
        dataset = local_data.load(files.splits[word], _checker(recipe), files.types)
        cached[word] = [file["filename"] for file in dataset.cache_files]
    return {"path": "arrow", "name": None, "data_dir": None, "data_files": cached}


def _mixture(recipe: Recipe) -> Data:
    """TRL mixes, once the local files are checked."""
    from trl.scripts.utils import DatasetMixtureConfig, get_dataset

    parts = []
    for part in recipe.arguments["datasets"]:
        files = _local_files(part)
        parts.append(part | _as_arrow(recipe, part["path"], files, part.get("split", "train")) if files else part)
    try:
        return get_dataset(DatasetMixtureConfig(parts, recipe.arguments.get("streaming", False)))["train"]
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UsageError(f"cannot load `datasets`: {error.__cause__ or error}") from error


def _local_files(part: dict[str, Any]) -> data_files.Source | None:
    """`part` holds arguments of `load_dataset`, whose `path` is a builder such as "csv", a folder or the Hub's."""
    path, folder, named = os.path.expanduser(part["path"]), part.get("data_dir") or "", part.get("data_files")
    if path not in rows.FORMATS.values():
        if not os.path.isdir(path):
            return data_files.by_split(path)
        folder = os.path.join(path, folder)
    if not named:
        return data_files.by_split(folder, part.get("name")) if folder else None
    splits = {}
    for split, names in datasets.data_files.sanitize_patterns(named).items():
        if any("://" in str(name) for name in names):
            return None
        sources = [data_files.by_split(os.path.join(folder, str(name))) for name in names]
        found = [source.splits.get("train", []) if source else [] for source in sources]
        if not all(found):
            return None
        splits[split] = [file for files in found for file in files]
    return data_files.Source(splits, {})


def _hold_out(dataset: Data, size: float, seed: int) -> dict[str, Data]:
    if isinstance(dataset, datasets.IterableDataset):
        raise UsageError("`test_split_size` cannot split a stream; name a `dataset_test_split`")
    try:
        count_or_share = int(size) if size >= 1 and size == int(size) else size
        return dict(dataset.train_test_split(test_size=count_or_share, seed=seed))
    except ValueError as error:
        raise UsageError(f"`test_split_size` is {size}, and the data has {len(dataset)} rows: {error}") from None


def _mapped(recipe: Recipe, dataset: Data) -> Data:
    source = recipe.arguments.get("dataset_name") or "datasets"
    names = dataset.column_names or list(next(iter(dataset)))
    checker = _checker(recipe)
    checker.settle(source, names)
    if not (mapping := checker.columns):
        return dataset
    # Left to infer them, `map` would take the types of the first thousand rows for those of all.
    features = dataset.features and datasets.Features(
        {
            name: dataset.features[form] if columns.is_name(form) else local_data.feature_of(form)
            for name, form in mapping.items()
        }
    )
    return dataset.map(
        lambda row, index: columns.apply(f"{source}, row {index + 1}", row, mapping),
        with_indices=True,
        remove_columns=names,
        features=features,
    )
