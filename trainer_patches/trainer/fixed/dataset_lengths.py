"""Reads from a trainer's dataset what its batches will ask of the device."""

import math
from collections.abc import Callable, Sized
from typing import Any

import datasets
import numpy as np
from transformers import Trainer, TrainingArguments

from neuron_hf.shapes import lengths
from neuron_hf.shapes.lengths import SAMPLE, SPARE, Table
from neuron_hf.shapes.planner import Examples
from neuron_hf.trainer_patches.trainer import trl_trainers
from neuron_hf.training.scorer import IGNORED

UNLIMITED = 2**31
UNREAD_PROMPT = 256  # the plan grows when they are longer


def of_scored_data(trainer: Trainer, dataset: datasets.Dataset, batch_size: int, shares: bool) -> list[Examples]:
    """For the trainers whose sequences are all in the dataset. Empty if its columns are not the ones that we know."""
    table, kind, limit = Table(dataset), trl_trainers.kind_of(trainer) or "", trainer.args.max_length
    if not lengths.is_readable(dataset):
        return [_assumed(kind, trainer.args, limit, batch_size)] if limit else []
    kinds = _READERS[kind](table, batch_size, limit, shares, trainer.args)
    return kinds if table.is_whole else [each.limited_to(limit or int(each.lengths.max() * SPARE)) for each in kinds]


def _assumed(kind: str, args: TrainingArguments, limit: int, batch_size: int) -> Examples:
    packing = args.packing_strategy if kind == "sft" and args.packing else None
    if packing not in (None, "wrapped"):
        return lengths.assumed_packed(limit, batch_size)
    return lengths.assumed(limit, batch_size, 2 if kind in ("dpo", "reward") else 1, is_full=packing == "wrapped")


def _sft(table: Table, batch_size: int, limit: int | None, shares: bool, args: TrainingArguments) -> list[Examples]:
    if "input_ids" not in table:
        return []
    labels = np.array(
        [np.count_nonzero(np.asarray(row.get("labels", row["input_ids"])) != IGNORED) for row in table.sample]
    )
    tokens = table.lengths("input_ids")
    if "seq_lengths" not in table:
        return [Examples.of_columns([tokens], labels, batch_size)]
    owners = np.repeat(np.arange(len(tokens)), table.lengths("seq_lengths"))
    return [Examples(tokens, labels, table.values("seq_lengths"), owners, batch_size)]


def _dpo(table: Table, batch_size: int, limit: int | None, shares: bool, args: TrainingArguments) -> list[Examples]:
    if not all(column in table for column in ("prompt_ids", "chosen_ids", "rejected_ids")):
        return []
    prompt = table.lengths("prompt_ids")
    pair = [(prompt + table.lengths(column)).clip(max=limit or UNLIMITED) for column in ("chosen_ids", "rejected_ids")]
    prompt = prompt.clip(max=limit or UNLIMITED)
    shared = prompt if shares and args.truncation_mode == "keep_start" else 0
    return [Examples.of_columns(pair, pair[0] + pair[1] - 2 * prompt, batch_size, shared)]


def _kto(table: Table, batch_size: int, limit: int | None, shares: bool, args: TrainingArguments) -> list[Examples]:
    if "prompt_ids" not in table:
        return []
    prompt = table.lengths("prompt_ids")
    columns = [column for column in ("completion_ids", "KL_completion_ids") if column in table]
    totals = [(prompt + table.lengths(column)).clip(max=limit or UNLIMITED) for column in columns]
    return [Examples.of_columns([total], (total - prompt).clip(min=0), batch_size) for total in totals]


def _reward(table: Table, batch_size: int, limit: int | None, shares: bool, args: TrainingArguments) -> list[Examples]:
    if not ("chosen_ids" in table and "rejected_ids" in table):
        return []
    return [
        Examples.of_columns([table.lengths("chosen_ids"), table.lengths("rejected_ids")], np.array([2]), batch_size)
    ]


_READERS = {"sft": _sft, "dpo": _dpo, "kto": _kto, "reward": _reward}


def of_async_rollouts(trainer: Trainer) -> tuple[np.ndarray, int]:
    """The longest sequence that each prompt leads to, and how many of those fill a batch's `token_budget`."""
    if trainer.rollout_worker is None:  # only the main rank is sure to know the budget, and the others take its plan
        return np.zeros(0, int), 1
    args, given = trainer.args, trainer.rollout_worker._loop_kwargs
    options = {"tools": given["tools"] or None, "add_generation_prompt": True, "return_dict": False}
    options |= args.chat_template_kwargs or {}

    def tokenize(prompts: list[Any]) -> list[Sized]:
        return [trainer.processing_class.apply_chat_template(prompt, **options) for prompt in prompts]

    is_read = given["environment_factory"] is None
    prompts = prompt_lengths(trainer, trainer.train_dataset, tokenize) if is_read else np.array([UNREAD_PROMPT])
    turns = 1 if is_read and not given["tools"] else 2
    found = (prompts + turns * args.max_completion_length).clip(max=args.token_budget)  # TRL drops longer ones
    return found, math.ceil(args.token_budget / found.mean())


def prompt_lengths(
    trainer: Trainer, dataset: datasets.Dataset, tokenize: Callable[[list[Any]], list[Sized]] | None = None
) -> np.ndarray:
    """In tokens. Of a large dataset: a sample, the longest texts, and some room above those."""
    if not lengths.is_stored(dataset):
        prompts, complete = [row.get("prompt") for row in lengths.first_rows(dataset)], False
    elif "prompt" not in dataset.column_names:
        prompts, complete = [], True
    else:
        rows = np.arange(len(dataset))
        if not (complete := len(dataset) <= 2 * SAMPLE):
            longest = np.argpartition(-Table(dataset).text_sizes("prompt"), SAMPLE // 16)[: SAMPLE // 16]
            rows = np.concatenate([rows[:: len(dataset) // SAMPLE], longest])
        prompts = list(dataset.select_columns("prompt")[rows.tolist()]["prompt"])
    if not (prompts and all(prompts)) or getattr(trainer, "environment_factories", None):
        return np.array([UNREAD_PROMPT])  # also where environments write the prompts
    found = np.array([len(ids) for ids in (tokenize(prompts) if tokenize else trainer._tokenize_prompts(prompts)[0])])
    return found if complete else np.append(found, int(found.max() * SPARE))
