"""Turn local files into a dataset, after checking every row."""

import glob
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet
from datasets.data_files import DataFilesDict, EmptyDatasetError, get_data_patterns

from neuron_hf.errors import UsageError
from neuron_hf.recipes import rows
from neuron_hf.recipes.columns import CHAT_OR_TEXT, CHATS, Checker

MAX_DEPTH = 32  # Arrow's own limit is 64, and its error names no row
_SCALARS = {str: "string", bool: "bool", int: "int64", float: "float64"}
_MIXED = "mixed"


def files_by_split(name: str) -> dict[str, list[Path]] | None:
    """None for what `datasets` should open itself: the Hub, and folders with a card or other formats."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        if (path / "README.md").exists():
            return None
        folder = str(path.resolve())
        try:
            found = DataFilesDict.from_patterns(get_data_patterns(folder), base_path=folder)
        except EmptyDatasetError:
            raise UsageError(f"the folder {name} holds no data files") from None
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            raise UsageError(f"{name} was written by `save_to_disk`; write it with `to_parquet` and name that file")
        splits = {str(split): [Path(file) for file in files] for split, files in found.items()}
        return splits if all(rows.format_of(file) for files in splits.values() for file in files) else None
    if rows.format_of(path) is None:
        if path.exists():
            raise UsageError(f"{name} has none of the suffixes {', '.join(rows.FORMATS)}")
        return None
    files = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not files:
        raise UsageError(f"there is no file {path.absolute()}")
    return {"train": files}


def load(files: list[Path], checker: Checker) -> datasets.Dataset:
    parquet = [file for file in files if rows.format_of(file) == "parquet"]
    if parquet and parquet != files:
        raise UsageError(f"{parquet[0]} is Parquet and other files of its split are not; convert them to one format")
    dataset = _parquet(files, checker) if parquet else _text(files, checker)
    if dataset is None:
        raise UsageError(f"{files[0]} holds no rows")
    return dataset


def _parquet(files: list[Path], checker: Checker) -> datasets.Dataset | None:
    loaded = []
    for file in files:
        try:
            if not pyarrow.parquet.read_metadata(file).num_rows:
                continue
            dataset = datasets.Dataset.from_parquet(glob.escape(str(file)))
            loaded.append(dataset)
            datasets.concatenate_datasets([loaded[0], dataset])
        except (OSError, ValueError, pyarrow.ArrowException, datasets.exceptions.DatasetsError) as error:
            raise UsageError(f"cannot read {file} as Parquet: {error.__cause__ or error}") from None
        checker.settle(str(file), dataset.column_names)
        read = {*checker.sources, *CHAT_OR_TEXT, *CHATS, *(name for form in checker.formats for name in form)}
        for number, row in enumerate(dataset.select_columns(sorted(read & set(dataset.column_names))), 1):
            checker.check(f"{file}, row {number}", row)
    return datasets.concatenate_datasets(loaded) if loaded else None


def _text(files: list[Path], checker: Checker) -> datasets.Dataset | None:
    """Two passes, so that the types come from all rows and no row needs to stay in memory."""
    shapes: dict[str, Any] = {}
    digest = hashlib.sha256()
    for file in files:
        for place, row in rows.read(file):
            checker.check(place, row)
            for name, value in row.items():
                shapes[name] = _widen(shapes.get(name), value, place, depth=1)
            digest.update(repr(row).encode())
    if not shapes:
        return None
    features = datasets.Features({name: _feature(shape) for name, shape in shapes.items()})
    # `datasets` caches by these arguments, and would take a list for shards.
    source = {"files": tuple(map(str, files)), "names": tuple(shapes), "content": digest.hexdigest()}
    return datasets.Dataset.from_generator(_rows, features=features, gen_kwargs=source)


def _rows(files: tuple[str, ...], names: tuple[str, ...], content: str) -> Iterator[dict[str, Any]]:
    return (dict.fromkeys(names) | row for file in files for _, row in rows.read(Path(file)))


def _widen(shape: Any, value: Any, place: str, depth: int) -> Any:
    """The type that holds both what `shape` did and `value`: a dtype's name, a list or dict of shapes, or mixed."""
    if depth > MAX_DEPTH:
        raise UsageError(f"{place}: nested deeper than {MAX_DEPTH} levels")
    if value is None or shape == _MIXED:
        return shape
    if isinstance(value, list):
        if not isinstance(shape, list | None):
            return _MIXED
        inner = shape[0] if shape else None
        for item in value:
            inner = _widen(inner, item, place, depth + 1)
        return [inner]
    if isinstance(value, dict):
        # Arrow would give each object the keys of all the others, and a chat template would print them.
        if not value or not (shape is None or (isinstance(shape, dict) and shape.keys() == value.keys())):
            return _MIXED
        return {key: _widen((shape or {}).get(key), item, place, depth + 1) for key, item in value.items()}
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise UsageError(f"{place}: a whole number beyond 64 bits; put it in quotes")
    return _SCALARS[type(value)] if shape in (None, _SCALARS[type(value)]) else _MIXED


def _feature(shape: Any) -> Any:
    if isinstance(shape, list):
        return datasets.List(_feature(shape[0]))
    if isinstance(shape, dict):
        # `Json` takes text that looks like JSON for JSON, so a message saying "42" is safe only inside an object.
        return datasets.Json() if _MIXED in shape.values() else {key: _feature(item) for key, item in shape.items()}
    return datasets.Json() if shape == _MIXED else datasets.Value(shape or "null")
