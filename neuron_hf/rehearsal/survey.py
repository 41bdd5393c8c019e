"""How long the rows of a job's data are before the trainer cuts them, from a sample."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import datasets
import numpy as np
import trl

from neuron_hf.rehearsal.schema import Survey

SAMPLE = 2048
CHARACTERS_A_TOKEN = 4  # a rule of thumb for English, for when there is no tokenizer

Row = dict[str, Any]


def sample(dataset: datasets.Dataset) -> list[Row]:
    """Drawn at random, since data is often sorted, or laid out in a pattern."""
    chosen = np.random.default_rng(0).choice(len(dataset), min(SAMPLE, len(dataset)), replace=False)
    return list(dataset.select(np.sort(chosen), keep_in_memory=True))


def has_media(columns: Sequence[str] | None) -> bool:
    return not {"image", "images", "audio"}.isdisjoint(columns or ())


def of(
    rows: Sequence[Row],
    total: int | None,
    trainer: str,
    settings: Mapping[str, Any],
    tokenizer: Any,
    formatting: Callable[[Row], str] | None = None,
) -> Survey:
    """`rows` are a sample of `total`, and `settings` are the trainer's arguments."""
    field = settings.get("dataset_text_field") or "text"
    rows = [{field: formatting(row)} if formatting and "input_ids" not in row else row for row in rows]
    found = [[_length(each, row, tokenizer) for each in _sequences(row, trainer, field)] for row in rows]
    lengths, limit = np.array(found), settings.get("max_length")
    if settings.get("packing") and settings.get("packing_strategy", "bfd") != "bfd":  # the others split a long row
        limit = None
    is_over = lengths.max(1) > (limit or math.inf)
    kept = lengths * ~is_over[:, None] if trainer == "reward" else lengths.clip(max=limit or lengths.max())
    return {
        "rows": total,
        "sampled": len(rows),
        "is_tokenized": tokenizer is not None or "input_ids" in rows[0],
        "median": int(np.median(lengths.max(1))),
        "longest": int(lengths.max()),
        "limit": limit,
        "effect": "dropped" if trainer == "reward" else "cut",
        "share_over": float(is_over.mean()),
        "share_lost": float(1 - kept.sum() / max(1, lengths.sum())),
        "tokens_a_row": float(kept.sum(1).mean()),
        "context": float((kept**2).sum() / max(1, kept.sum())),
    }


def _sequences(row: Row, trainer: str, field: str) -> list[Any]:
    """Each is text, a chat or ids."""
    if "input_ids" in row:
        return [row["input_ids"]]
    row = trl.maybe_convert_to_chatml(dict(row))
    answers = {"sft": ["completion"], "kto": ["completion"] if "completion" in row else ["chosen", "rejected"]}
    if trainer in ("grpo", "rloo", "distillation"):
        return [row["prompt"]]
    if trainer == "sft" and "prompt" not in row:
        return [row["messages"] if "messages" in row else row[field]]
    prompt, ends = row.get("prompt", ""), [row[name] for name in answers.get(trainer, ["chosen", "rejected"])]
    return [prompt + end if type(prompt) is type(end) else end for end in ends]  # otherwise it holds its prompt


def _length(sequence: Any, row: Row, tokenizer: Any) -> int:
    if isinstance(sequence, list) and not any(isinstance(item, dict) for item in sequence[:1]):
        return len(sequence)
    if tokenizer is None:
        text = sequence if isinstance(sequence, str) else " ".join(str(turn.get("content")) for turn in sequence)
        return math.ceil(len(text) / CHARACTERS_A_TOKEN)
    if isinstance(sequence, str):
        ending = tokenizer.eos_token or ""
        return len(tokenizer(sequence.removesuffix(ending) + ending, verbose=False)["input_ids"])
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    options = {"tools": tools or None, "return_dict": False, **(row.get("chat_template_kwargs") or {})}
    return len(tokenizer.apply_chat_template(sequence, **options))
