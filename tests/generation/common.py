"""The oracle is the same model on the CPU, where the adapter hands every call to stock `generate`."""

import copy
import random

import torch

from neuron_hf import backend
from tests.support import tiny


def pair(family="qwen3", **overrides):
    stock = tiny.make_model(family, **overrides).eval()
    return stock, on_device(stock)


def on_device(model):
    return copy.deepcopy(model).to("neuron")


def prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(5, tiny.VOCABULARY) for _ in range(length)] for length in lengths]


def batch(rows):
    width = max(map(len, rows))
    ids = torch.tensor([[tiny.PAD] * (width - len(row)) + row for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != tiny.PAD).long()}


def cost(function):
    """What the device counts while `function` runs."""
    before = backend.counters()
    function()
    return backend.Counters(*(now - then for now, then in zip(backend.counters(), before, strict=True)))
