"""Finds how long a dataset's examples are, without disturbing the run."""

import copy
import itertools
import random
from typing import Any

import datasets
import numpy as np

from neuron_hf.trainer_patches.bucketed import padding, side_effects
from neuron_hf.trainer_patches.fixed.demand import Table

SAMPLE = 256  # examples that are collated when no column gives the lengths
_ANSWERS = ("chosen_ids", "rejected_ids", "completion_ids", "KL_completion_ids")


def example_lengths(trainer: Any, dataset: Any) -> np.ndarray | None:
    """In tokens; None if they cannot be known. Other streams than those of `datasets` may be readable only once."""
    if dataset is None or not (_is_indexed(dataset) or isinstance(dataset, datasets.IterableDataset)):
        return None
    with side_effects.host_generators_kept():
        try:
            lengths = _from_columns(dataset) if _holds_token_ids(dataset) else _from_collator(trainer, dataset)
        except Exception:  # the run itself will report bad data, and a collator need not accept a lone example
            return None
    if lengths is None or not len(lengths):
        return None
    return lengths.clip(max=getattr(trainer.args, "max_length", None) or lengths.max())


def _is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not hasattr(dataset, "_ex_iterable")


def _holds_token_ids(dataset: Any) -> bool:
    if not isinstance(dataset, (datasets.Dataset, datasets.IterableDataset)):
        return False
    return not {"input_ids", *_ANSWERS}.isdisjoint(next(iter(dataset)))


def _from_columns(dataset: Any) -> np.ndarray:
    table = Table(dataset)
    if "input_ids" in table:
        return table.lengths("input_ids")
    answers = np.max([table.lengths(column) for column in _ANSWERS if column in table], axis=0)
    return answers + (table.lengths("prompt_ids") if "prompt_ids" in table else 0)


def _from_collator(trainer: Any, dataset: Any) -> np.ndarray | None:
    if not side_effects.is_stateless(trainer.data_collator):
        return None
    if _is_indexed(dataset):
        chosen = random.Random(0).sample(range(len(dataset)), min(SAMPLE, len(dataset)))
        examples = (dataset[index] for index in chosen)
    else:
        examples = (example for example in itertools.islice(dataset, SAMPLE))
    collate = trainer._get_collator_with_removed_columns(trainer.data_collator)
    lengths = []
    for example in examples:
        size = padding.size_of(collate([copy.deepcopy(example)]))
        if size is None:
            return None
        lengths.append(size.length)
    return np.array(lengths)
