"""Run `generate` on the static engine for a model on `neuron`, and answer on the device that the inputs came from.

Why: stock `generate` concatenates the ids at each token, so it compiles at every position of every prompt length. It
also waits for the host at each token, and samples on the CPU.
Remove when: Transformers decodes and samples on fixed shapes on this device.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from neuron_hf import log
from neuron_hf.backend import DEVICE, modes
from neuron_hf.backend.transfer import download
from neuron_hf.model.precision import mixed_precision
from neuron_hf.patching import wrap

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def needed(module: ModuleType) -> bool:
    return True


def apply(module: ModuleType, undo: ExitStack) -> None:
    wrap(module.GenerationMixin, "generate", _generate, undo)


def _generate(original: Callable[..., Any], model: PreTrainedModel, *args: object, **kwargs: object) -> Any:
    if getattr(getattr(model, "device", None), "type", None) != DEVICE:
        return original(model, *args, **kwargs)
    # Imported late: this adapter is applied while Transformers' modelling code is still loading.
    from neuron_hf.generation import engine_for, stock_calls
    from neuron_hf.generation.options import PROMPT_ARGUMENTS, read_options, read_stepped
    from neuron_hf.generation.stepping import stepped
    from neuron_hf.model import shards
    from neuron_hf.model.inspection import Unsupported
    from neuron_hf.training import mixing

    _, *names = inspect.signature(original).bind(model, *args, **kwargs).arguments
    arguments: dict[str, Any] = dict(zip(names, args, strict=False)) | kwargs
    inputs = (arguments.get(name) for name in ("inputs", "input_ids", "inputs_embeds", model.main_input_name))
    home = next((tensor.device for tensor in inputs if isinstance(tensor, torch.Tensor)), model.device)
    options, stand_in, mode = None, None, mixing.current()
    with modes.suspended(), ExitStack() as stack:
        try:
            engine, dtype = engine_for(model), mixed_precision(model)
            arguments, first_call = _fetched(arguments, PROMPT_ARGUMENTS), None
            if decoder := engine.architecture.structure.decoder:
                stack.enter_context(engine.gathered(dtype))
                first_call = partial(stock_calls.first_call, original, engine.model, decoder, arguments, mode, dtype)
            try:
                options = read_options(model, engine.architecture, first_call, **arguments)
            except Unsupported:
                if first_call and arguments.get("pixel_values") is not None:
                    raise
                engine.check_stepped(call := read_stepped(model, **arguments), dtype)
                stand_in = stepped(model, engine, call, dtype)
        except Unsupported as unsupported:
            reason = str(unsupported)
        if options is not None:
            return engine.generate(options, dtype).to(home, non_blocking=True)
    if stand_in is not None:
        return stock_calls.on_host(original, stand_in, stock_calls.without_cache(arguments), home)
    if shards.is_sharded(model):
        log.warn_once(f"{reason}, so this call takes stock `generate`, which compiles for each new length")
        return stock_calls.on_device(original, model, arguments, home)
    log.warn_once(f"{reason}, so this call takes stock `generate`, which runs op by op between host and device")
    return stock_calls.on_host(original, model, arguments, home)


def _fetched(arguments: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    tensors = {name: arguments.get(name) for name in names}
    remote = {name: x for name, x in tensors.items() if isinstance(x, torch.Tensor) and x.device.type == DEVICE}
    return arguments | dict(zip(remote, download(list(remote.values())), strict=True)) if remote else arguments
