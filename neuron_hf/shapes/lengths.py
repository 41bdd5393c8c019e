"""The lengths in a dataset, found without running any of the user's code.

A transform or a generator may draw random numbers, keep a count, or give its rows only once. So a dataset that has one
is not read, and is planned from its limit on the length.
"""

import functools
import itertools
import math
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch.utils import _pytree as pytree

from neuron_hf.model import origins
from neuron_hf.shapes.planner import Examples

SAMPLE = 1024  # rows read from a stream
SPARE = 1.1  # on the longest row, when not all were read
_TEMPLATE = 32  # tokens that a collator may add to a text
COMPLETION_SHARES = (1.0, 0.5, 0.25)  # of the limit; how long completions will be is not known in advance
_ASSUMED_SPREAD = 16  # unread sequences are taken to lie between the limit and this fraction of it

Row = Mapping[str, Sequence[int]]


def is_stored(dataset: object) -> bool:
    """Whether Arrow holds the very rows that the trainer gets."""
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"


def is_readable(dataset: object) -> bool:
    """Whether reading rows now changes nothing that the run will see."""
    if isinstance(dataset, datasets.IterableDataset):
        return not _holds_user_code(dataset, set())
    return is_stored(dataset) or type(dataset) in (list, tuple)


def first_rows(dataset: Iterable[Row], count: int = SAMPLE) -> list[Row]:
    """Empty if the dataset may not be read."""
    return list(itertools.islice(dataset, count)) if is_readable(dataset) else []


def _holds_user_code(thing: object, seen: set[int]) -> bool:
    if id(thing) in seen or isinstance(thing, str | int | float | type):
        return False
    seen.add(id(thing))
    if isinstance(thing, Iterator) or (callable(thing) and origins.foreign(thing)):
        return True
    parts: Iterable[object] = ()
    if isinstance(thing, dict | list | tuple):
        parts = thing.values() if isinstance(thing, dict) else thing
    elif isinstance(thing, functools.partial):
        parts = (thing.func, *thing.args, *thing.keywords.values())
    elif isinstance(thing, types.MethodType):
        parts = [thing.__self__]
    elif type(thing).__module__.startswith("datasets."):
        parts = getattr(thing, "__dict__", {}).values()
    elif isinstance(thing, datasets.IterableDataset):  # a subclass of the script's
        return True
    return any(_holds_user_code(part, seen) for part in parts)


class Table:
    """Lengths of list columns: of every row where Arrow has them, else of the first rows."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.is_whole = is_stored(dataset)
        self.sample = first_rows(dataset, SAMPLE // 4 if self.is_whole else SAMPLE)

    def __contains__(self, column: str) -> bool:
        return bool(self.sample) and column in self.sample[0]

    def lengths(self, column: str) -> np.ndarray:
        if not self.is_whole:
            return np.array([len(row[column]) for row in self.sample])
        return self._in_use(pc.list_value_length(self._dataset.data[column])).to_numpy().astype(np.int64)

    def values(self, column: str) -> np.ndarray:
        if not self.is_whole:
            return np.concatenate([row[column] for row in self.sample])
        return pc.list_flatten(self._in_use(self._dataset.data[column])).to_numpy()

    def text_sizes(self, column: str) -> np.ndarray:
        """The bytes of all text in each row of a whole table, however it is nested."""
        sizes = np.concatenate([_text_bytes(chunk) for chunk in self._dataset.data[column].chunks])
        return self._in_use(pa.chunked_array([sizes])).to_numpy()

    def _in_use(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """Selecting, filtering and shuffling keep the table whole and list the rows beside it."""
        rows = self._dataset._indices
        return column if rows is None else column.take(rows.column(0))


def _text_bytes(values: pa.Array) -> np.ndarray:
    values = getattr(values, "storage", values)
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        return pc.binary_length(values).fill_null(0).to_numpy().astype(float)
    if pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        owners = np.repeat(np.arange(len(values)), pc.list_value_length(values).fill_null(0))
        return np.bincount(owners, _text_bytes(values.flatten()), len(values))
    return sum(map(_text_bytes, values.flatten() if pa.types.is_struct(values.type) else ()), np.zeros(len(values)))


def of_rows(dataset: object, limit: int | None, tokenize: Callable[[str], Sized] | None) -> np.ndarray:
    """About how long the rows are that any collator makes of a dataset. Empty if nothing tells."""
    table = Table(dataset)
    first = table.sample[0] if table.sample and isinstance(table.sample[0], Mapping) else {}
    tokens = [name for name, value in first.items() if name.endswith(("_ids", "labels")) and _is_ids(value)]
    if whole := [name for name in tokens if name.endswith(("input_ids", "labels"))]:
        found = np.max([table.lengths(name) for name in whole], axis=0)
    elif answers := [name for name in tokens if name != "prompt_ids"]:
        found = np.max([table.lengths(name) for name in answers], axis=0)
        found += table.lengths("prompt_ids") if "prompt_ids" in tokens else 0
    elif first and tokenize:
        texts = [" ".join(x for x in pytree.tree_leaves(dict(row)) if isinstance(x, str)) for row in table.sample]
        found = np.array([len(tokenize(text)) + _TEMPLATE for text in texts])
    else:
        return _spread(limit) if limit else np.zeros(0, int)
    is_complete = tokens and (table.is_whole or len(table.sample) < SAMPLE)
    return found if is_complete else np.append(found, max(limit or 0, int(found.max() * SPARE)))


def of_images(dataset: object, processor: Any) -> tuple[int, int]:
    """About the most tokens that images add to a row, and the most patches in one image, from the first rows."""
    token = getattr(processor, "image_token", None)
    if not (token and hasattr(processor, "image_processor") and origins.is_library(type(processor).__module__)):
        return 0, 0
    rows: list[Any] = first_rows(dataset, SAMPLE // 16)  # type: ignore[arg-type]
    each = [[x for x in pytree.tree_leaves(dict(row)) if hasattr(x, "getpixel")] for row in rows]
    if (largest := max(itertools.chain(*each), key=lambda image: math.prod(image.size), default=None)) is None:
        return 0, 0
    inputs = processor(images=[[largest.convert("RGB")]], text=[str(token)], return_tensors="pt")
    pixels = inputs.get("pixel_values")
    patches = len(pixels) if isinstance(pixels, torch.Tensor) and pixels.ndim == 2 else 0  # else of one size for all
    return math.ceil(inputs["input_ids"].numel() * max(map(len, each)) * SPARE), math.ceil(patches * SPARE)


def tokenizing(processor: object) -> Callable[[str], Sized] | None:
    """None unless it is a library's tokenizer."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if not (hasattr(tokenizer, "encode") and origins.is_library(type(tokenizer).__module__)):
        return None
    return functools.partial(tokenizer.encode, verbose=False)


def _is_ids(value: object) -> bool:
    if not isinstance(value, list | np.ndarray | torch.Tensor) or getattr(value, "shape", None) == ():
        return False
    first = np.asarray(value[:1])
    return first.shape == (1,) and np.issubdtype(first.dtype, np.integer)


def _spread(limit: int) -> np.ndarray:
    return np.geomspace(max(1, limit // _ASSUMED_SPREAD), limit).round().astype(int)


def assumed(limit: int, a_batch: int, sequences: int = 1, is_full: bool = False) -> Examples:
    """For a dataset that is not read, whose examples have this many sequences of up to `limit` tokens."""
    lengths = np.full_like(_spread(limit), limit) if is_full else _spread(limit)
    return Examples.of_columns([lengths] * sequences, lengths * sequences, a_batch).limited_to(limit)


def assumed_packed(limit: int, a_batch: int) -> Examples:
    """The same, where several sequences together fill the `limit` of each example."""
    counts = np.arange(1, min(limit, _ASSUMED_SPREAD) + 1)
    owners, tokens = np.repeat(np.arange(len(counts)), counts), np.full(len(counts), limit)
    return Examples(tokens, tokens, limit // counts[owners], owners, a_batch).limited_to(limit)


class Rollouts(NamedTuple):
    """How the batches of a generating trainer are made up."""

    prompts: np.ndarray  # their lengths
    rows: int  # of a batch
    group: int  # completions of one prompt
    together: int  # of those, how many are sure to be in the same batch
    completion: int  # the most tokens in one

    def examples(self, shares: bool) -> list[Examples]:
        kinds = []
        for share in COMPLETION_SHARES:
            completion = math.ceil(share * self.completion)
            lengths, labels = [self.prompts + completion] * self.together, np.array([completion * self.together])
            shared = self.prompts if shares else 0
            groups, repeats = self.rows // self.together, self.group // self.together
            kinds.append(Examples.of_columns(lengths, labels, groups, shared, repeats))
        return kinds
