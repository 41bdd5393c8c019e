"""The table of upstream's private names, against our source and against upstream."""

import functools
import importlib

import pytest

from neuron_hf import upstream
from neuron_hf.trainer_patches import registry
from neuron_hf.upstream.names import COMMANDS, NAMES, RECENT_MODULES, RUN
from tests.matrix import parity, record
from tests.support import processes, releases
from tests.upstream import renaming, scan

# The scan cannot tell these from upstream's: our own attributes, files and folders, parts of names, and Python's own.
OTHERS = """
    _core_count _fp16_was_given _generation_batch_was_given _name _original _takes_meta _view
    _earlier _saving _vllm_weights _fft_ _foreach_ _linalg_ _size _trainer _initializing
    _own_forward _ids _like _compute _publish _send _loaded _route
    _blocks _scales _scale_inv _scale_offset _scale_scales _scale_values
"""


def test_the_source_uses_the_declared_names_and_no_others():
    used, declared = scan.used(), {name.name for name in NAMES}
    undeclared = {name: modules for name, modules in used.items() if name not in {*declared, *OTHERS.split()}}
    assert not undeclared, "declare these in neuron_hf/upstream/names.py"
    assert not {*declared, *OTHERS.split()} - used.keys()
    assert {name.needed_by for name in NAMES} <= {RUN, COMMANDS, *registry.ADAPTERS}


def test_the_scan_finds_each_way_of_using_a_name():
    source = """
from torch._one import _two
import torch.utils._three
class Ours(Theirs):
    def _four(self):
        self._own = self._five
        return trainer._six, getattr(model, "_seven", None), overridden(config, _eight=self._own), sys._getframe()
import sys
"""
    assert scan.in_source(source) == {f"_{x}" for x in ("one", "two", "three", "four", "five", "six", "seven", "eight")}


def missing():
    installed = (x for x in NAMES if not (x.module.startswith("torch_neuronx.") or upstream.is_yet_to_come(x.module)))
    return [str(name) for name in installed if upstream.is_missing(name, importlib.import_module(name.module))]


@pytest.mark.parametrize("release", [None, *releases.OLD_TRL])
def test_each_name_is_there(release):
    assert processes.call(processes.NEURON | (releases.env(release) if release else {}), missing).value == []


@functools.cache
def in_stock(trainer):
    return processes.call(processes.CPU, record.run, renaming.cell_of(trainer)).value


def trainer_that_needs(name):
    kinds = {"dpo": "DPO", "grpo": "GRPO", "generation": "GRPO", "distillation": "Distillation"}
    modules = " ".join(each.module for each in NAMES if each.name == name)
    return "SFT" if "sft" in modules else next((kind for word, kind in kinds.items() if word in modules), "SFT")


ALWAYS = ("_attn_implementation_internal", "_get_num_items_in_batch", "_checkpoint_without_reentrant_generator")


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in ALWAYS else pytest.mark.full) for x in sorted({name.name for name in NAMES})],
)
def test_without_a_name_a_run_stops_or_is_right_and_says_so(name):
    trainer = trainer_that_needs(name)
    ours, output = processes.call(processes.STOCK_ON_NEURON, renaming.run_without, name, trainer)
    if isinstance(ours, str):
        assert f"{name}_of_old" in ours + output
        return
    errors = parity.errors_against(ours, in_stock(trainer))
    assert all(error <= parity.FP32_LIMITS[kind] for kind, error in errors.items()), errors
    loaded = (each for each in NAMES if "launch" not in each.module and each.module not in RECENT_MODULES)
    needs = {each.needed_by for each in loaded if each.name == name and not each.releases}
    assert RUN not in needs
    for adapter in needs - {COMMANDS}:
        assert output.count(f"the adapter `{adapter}` does not fit") == 1
