"""The emulator behind the interface of `backend`. Importing this module builds the core; `install` adds the device."""

import types
import warnings
from collections.abc import Callable

import torch

from neuron_hf import imports
from neuron_hf.backend import DEVICE, Description
from neuron_hf.backend.emulator import (
    calls,
    fused_attention,
    ledger,
    pricing,
    process_group,
    rng,
    rules,
    runtime,
    substitutes,
    surface,
)
from neuron_hf.backend.emulator.ledger import counters, programs, record_sources, sources
from neuron_hf.backend.emulator.native import core, untraced
from neuron_hf.backend.emulator.nki import install as install_nki

__all__ = ["available", "counters", "describe", "install", "programs", "record_sources", "sources"]


def install() -> None:
    torch.utils.rename_privateuse1_backend(DEVICE)
    callbacks: list[Callable[..., object]] = [
        runtime.on_start,
        ledger.on_sync,
        rules.rule,
        pricing.price,
        calls.operand,
    ]
    python_side = types.SimpleNamespace(**{function.__name__: untraced(function) for function in callbacks})
    substitutes.install()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing PyTorch's generic kernels
        core.install(python_side, rules.computed_ops(), sorted(rules.METADATA_ONLY))
        fused_attention.install()
    surface.install()
    install_nki()
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    rng.manual_seed(torch.initial_seed())
    process_group.register()
    imports.when_imported("torch._dynamo", _extend_dynamo)


def available() -> bool:
    return True


def describe() -> Description:
    return Description(True, runtime.CHIP, core.CORES, {})


def _extend_dynamo(_: types.ModuleType) -> None:
    from neuron_hf.backend.emulator import compiler, graph_breaks

    compiler.register()
    graph_breaks.install()
