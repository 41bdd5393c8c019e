"""A model whose code comes with its weights, loaded with `trust_remote_code`."""

import importlib
import inspect
import json
import re

import pytest
import torch
import transformers

from neuron_hf.model import inspection
from neuron_hf.model.architecture import examine
from tests.generation.common import batch, on_device, prompts
from tests.generation.test_greedy import assert_same as assert_same_text
from tests.support import tiny
from tests.training.rows.test_models import assert_same, make_batch

SOURCE = """
import random

import torch
from torch import nn
from transformers import LlamaForCausalLM

SEEN = []


class Reversal(torch.autograd.Function):
    pass


def gated(values):
    return values * values.sigmoid()


class NarrowMLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down, self.up, self.notes = nn.Linear(width, 8), nn.Linear(8, width), {{}}

    def forward(self, hidden):
        {in_layer}
        return self.up(gated(self.down(hidden)))


class NarrowForCausalLM(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = NarrowMLP(config.hidden_size)
        self.post_init()

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, cache=None, labels=None, **kwargs):
        output = super().forward(input_ids, attention_mask, position_ids, cache=cache, labels=labels, **kwargs)
        {in_model}
        return output
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))

    def load(in_layer="", in_model="", source=None, family="llama"):
        config = tiny.make_config(family, layers=1).to_dict()
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_narrow.NarrowForCausalLM"}
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "modeling_narrow.py").write_text(source or SOURCE.format(in_layer=in_layer, in_model=in_model))
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True).eval()

    return load


def test_it_gets_the_packed_layout_and_the_engine(load, messages):
    stock = load()
    assert type(stock).__module__.startswith("transformers_modules.")
    assert_same(stock, make_batch())
    assert any("use the packed layout" in message for message in messages)
    assert_same_text(stock, on_device(stock), batch(prompts(3, 20)), max_new_tokens=8)


@pytest.mark.parametrize(
    "line",
    [
        "self.latest = hidden",
        "self.notes['norm'] = hidden.norm()",
        "self.notes.update(norm=hidden.norm())",
        "SEEN.append(hidden.shape)",
        "print(hidden.shape)",
        "hidden = hidden * random.random()",
        "hidden = Reversal.apply(hidden)",
        "hidden = hidden / 2 if hidden.size(1) > 4096 else hidden",
        "hidden = hidden * max(1, hidden.size(1) / 4096)",
        "hidden = hidden * torch.tensor(hidden.shape[1] / 4096).clamp(min=1.0)",
        "hidden = hidden / 2 if hidden.size(1) - 4096 > 0 else hidden",
        "length = len(hidden[0]); hidden = hidden.mul(1 + length // 4096)",
    ],
)
def test_what_a_check_could_miss_keeps_it_on_its_own_shapes_and_is_named(load, line):
    assert f"line 25 is `{line}`" in inspection.change_in(load(in_layer=line))


def test_only_a_part_of_the_model_may_change_a_gradient(load):
    assert inspection.change_in(load(in_layer="hidden = hidden / 2 + hidden.detach() / 2")) is None
    assert "detach" in inspection.change_in(load(in_model="output.logits.detach()"))


@pytest.mark.parametrize(
    "family",
    ["llama", *(pytest.param(x, marks=pytest.mark.full) for x in ("qwen3", "deepseek_v3", "granite", "olmo2"))],
)
def test_code_in_the_manner_of_transformers_own_passes(family, load):
    """Most remote code starts as one of those files, with its imports made absolute."""
    source = inspect.getsource(importlib.import_module(f"transformers.models.{family}.modeling_{family}"))
    source = source.replace("from ...", "from transformers.").replace("transformers. import", "transformers import")
    source = source.replace("from .conf", f"from transformers.models.{family}.conf")
    name = re.search(r"class (\w+ForCausalLM)", source)[1]
    assert examine(load(source=f"{source}\nNarrowForCausalLM = {name}\n", family=family))


def test_its_own_step_of_generation_is_run(load):
    step = """
    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        return {"input_ids": input_ids[:, -2:]}
"""
    stock = load(source=SOURCE.format(in_layer="", in_model="") + step)
    options = {"input_ids": torch.tensor(prompts(20)), "max_new_tokens": 4, "use_cache": False}
    assert on_device(stock).generate(**options).tolist() == stock.generate(**options).tolist()


@pytest.mark.parametrize(
    ("where", "reason"),
    [
        ({"in_layer": "hidden = hidden - hidden.mean(1, keepdim=True)"}, "depends on where a token lies"),
        (
            {"in_model": "if self.training and labels is not None: return type(output)(2 * output[0], output[1])"},
            "its loss is not that of the next token",
        ),
    ],
)
def test_the_self_check_finds_the_rest(load, where, reason):
    with pytest.raises(inspection.Unsupported, match=reason):
        examine(load(**where))
