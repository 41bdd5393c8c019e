"""Trains one model type for a few steps on the device and on the CPU, and says how it went."""

import random
import re
from functools import partial
from typing import NamedTuple

import torch
import transformers
from datasets import Dataset
from transformers.models.auto import modeling_auto

from neuron_hf import backend
from tests.census import configs
from tests.matrix import parity, record
from tests.matrix.cell import Cell
from tests.support import processes, tiny

HEADS = {"CausalLM": "causal", "ImageTextToText": "image-text", "Seq2SeqLM": "sequence-to-sequence"}
STEPS = 5
RECURRENT = re.compile("Mamba|DeltaNet|Rwkv|LSTM|Lightning|Rglru")
_MAPPINGS = {"CausalLM": "CAUSAL_LM", "ImageTextToText": "IMAGE_TEXT_TO_TEXT", "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM"}


class Entry(NamedTuple):
    head: str
    model_type: str
    outcome: str  # "matches", "differs", "fails" or, if stock does not train it, "not built"
    layout: str = ""
    programs: int = 0
    late: int = 0
    reason: str = ""
    only_attention: bool = False


def model_types(head):
    return list(getattr(modeling_auto, f"MODEL_FOR_{_MAPPINGS[head]}_MAPPING_NAMES"))


def trainer_of(head, model_type):
    model, rng = configs.make_model(head, model_type), random.Random(0)

    special = [x for name, x in vars(model.config).items() if "token" in name and type(x) is int]  # an image's, say
    words = [word for word in range(10, tiny.VOCABULARY - 10) if word not in special]

    def tokens():
        return rng.choices(words, k=rng.randint(3, 60))

    rows = [{"input_ids": (ids := tokens()), "labels": ids} for _ in range(3 * STEPS)]
    rows = [row | {"labels": tokens()} for row in rows] if model.config.is_encoder_decoder else rows
    settings = {"max_steps": STEPS, "per_device_train_batch_size": 3, "optim": "sgd", "learning_rate": 0.005}
    args = transformers.TrainingArguments("out", logging_steps=1, save_strategy="no", disable_tqdm=True, **settings)
    collator = transformers.DataCollatorForSeq2Seq(tiny.make_tokenizer())
    return transformers.Trainer(model, args, collator, Dataset.from_list(rows))


def train(head, model_type):
    """The record, whether every layer is one of softmax attention, and whether any is compiled."""
    trainer = trainer_of(head, model_type)
    parts = list(trainer.model.get_decoder().modules())
    is_recurrent = any(isinstance(x, torch.nn.Conv1d) or RECURRENT.search(type(x).__name__) for x in parts)
    run = record.run(Cell("Trainer", build=lambda _: trainer))
    traced = [program.traced or "" for program in backend.programs()] if backend.available() else []
    return run, not is_recurrent, any(name.startswith(("_run_layers(", "_run_block(", "advance(")) for name in traced)


def survey(head, model_type):
    entry = partial(Entry, head, model_type)
    try:
        stock, only_attention, _ = processes.call(processes.CPU, train, head, model_type).value
        assert all(error == error for error in parity.errors_against(stock, stock).values()), "its loss is NaN"
    except (processes.CallFailed, AssertionError) as error:
        return entry("not built", reason=_last_error(error))
    try:
        (ours, _, is_compiled), output = processes.call(processes.NEURON, train, head, model_type)
        errors = parity.errors_against(ours, stock)
    except (processes.CallFailed, ValueError) as error:
        return entry("fails", reason=_last_error(error), only_attention=only_attention)
    layout, reason = _layout(output)
    layout = "op by op" if layout == "rows" and not is_compiled else layout
    if wrong := [f"{name} by {x:.0e}" for name, x in errors.items() if not x <= parity.FP32_LIMITS[name]]:
        reason = ", ".join(wrong)
    return entry("differs" if wrong else "matches", layout, ours.programs, ours.late_compiles, reason, only_attention)


def _layout(output):
    for layout, pattern in (
        ("own shapes", r"stock: (.*)"),
        ("op by op", r"runs op by op, between host and device: (.*)"),
        ("eager", r"the compiler rejected (.*?),"),
        ("rows", r"in training use the row layout: (?:\w+ cannot be packed: )?(.*)"),
    ):
        if found := re.search(pattern, output):
            return "packed blocks" if layout == "rows" and "runs on packed tokens" in output else layout, found[1]
    return "packed", ""


def _last_error(error):
    errors = re.findall(r"^[\w.]*(?:Error|Exception|Unsupported)\b.*", str(error), re.MULTILINE)
    return (errors or str(error).splitlines()[:1])[-1][:200]
