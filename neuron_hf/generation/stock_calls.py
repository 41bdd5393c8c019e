"""Runs stock `generate`, and answers on the device that the caller's inputs came from."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree
from transformers import Cache, DynamicCache, PreTrainedModel

from neuron_hf.backend import DEVICE, modes
from neuron_hf.generation.embeddings import Cached, FirstCall
from neuron_hf.model import copies, shards
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.recurrence import CACHE_NAMES
from neuron_hf.shapes.plan import Plan
from neuron_hf.training import mixing
from neuron_hf.training.rows.calls import Shared

Arguments = dict[str, Any]

_PLAN = Plan()  # for the calls outside a run


def on_host(stock: Callable[..., Any], model: PreTrainedModel, arguments: Arguments, home: torch.device) -> Any:
    """Its bookkeeping and the model's own forward run on the host, and weights meet them in the row layout."""
    # With a static cache, stock would compile the whole forward.
    arguments = _moved(_with_settings(arguments, disable_compile=True), mixing.HOST)
    with ExitStack() as stack:
        if not ((mode := mixing.current()) and mode.keeps_on_host):
            vocabulary = getattr(model.get_output_embeddings(), "out_features", 0)
            mode = mode or stack.enter_context(mixing.Mixing(_PLAN, {vocabulary}))
            stack.enter_context(mixing.inside_a_model(mode, Shared()))
        result = stock(model, **arguments)
    _moved([value for value in arguments.values() if isinstance(value, Cache)], home)
    return _moved(result, home)


class _Reached(Exception):
    """Carries the arguments of the decoder's first call."""


def first_call(
    stock: Callable[..., Any],
    model: PreTrainedModel,
    decoder: str,
    arguments: Arguments,
    mode: mixing.Mixing | None,
    dtype: torch.dtype | None,
) -> FirstCall:
    """What stock `generate` would hand to the `decoder` in the base model. The towers run as they do in training."""

    def reached(*args: object, **kwargs: object) -> None:
        if args:
            raise Unsupported("its decoder is given positional arguments")
        raise _Reached(_moved(kwargs, mixing.HOST))

    @contextmanager
    def in_the_model() -> Iterator[None]:
        with (
            torch.no_grad(),
            torch.autocast(DEVICE, dtype, enabled=dtype is not None),
            mixing.Mixing(mode.plan if mode else _PLAN, set()) as own,
            mixing.inside_a_model(own, Shared(is_stock=True, may_repeat_images=True)),
        ):
            yield

    def run(given: Arguments) -> Cached:
        name, cache = next((x for x in CACHE_NAMES if x in given), CACHE_NAMES[0]), DynamicCache()  # with no windows
        with in_the_model():
            model.base_model.get_submodule(decoder)(**given | {name: cache, "use_cache": True})
            return [(layer.keys + 0, layer.values + 0) for layer in cache.layers if layer.is_initialized]

    stand_in = part = copies.shallow(model)
    vars(stand_in).pop("forward", None)  # TRL's head and Accelerate's autocast are bound to the model itself
    for name in (model.base_model_prefix, *decoder.split(".")):
        part._modules[name] = copies.shallow(part.get_submodule(name))
        part = part.get_submodule(name)
    vars(part)["forward"] = reached
    try:
        with in_the_model():
            on_host(stock, stand_in, {name: x for name, x in arguments.items() if name != "streamer"}, mixing.HOST)
    except _Reached as call:
        # A mask that was built for a static cache has room for more than the prompt.
        caches = [x for x in call.args[0].values() if isinstance(x, Cache)]
        is_whole = not any(x.is_compileable for x in caches) and not shards.is_sharded(model)
        return FirstCall(call.args[0], partial(run, call.args[0]) if is_whole else None)
    raise Unsupported("it never calls its decoder")


def on_device(stock: Callable[..., Any], model: PreTrainedModel, arguments: Arguments, home: torch.device) -> Any:
    with modes.suspended():
        return _moved(stock(model, **_moved(arguments, model.device)), home)


def without_cache(arguments: Arguments) -> Arguments:
    return _with_settings(arguments, use_cache=False, cache_implementation=None, prefill_chunk_size=None)


def _with_settings(arguments: Arguments, **settings: object) -> Arguments:
    """Stock warns of settings beside a config."""
    if (config := arguments.get("generation_config")) is None:
        return arguments | settings
    vars(config := copy.deepcopy(config)).update(settings)
    return {name: value for name, value in arguments.items() if name not in settings} | {"generation_config": config}


def _moved(tree: Any, device: torch.device) -> Any:
    """A cache moves in place, since the caller may hold it."""

    def move(leaf: object) -> object:
        if isinstance(leaf, Cache):
            for holder in (leaf, *getattr(leaf, "layers", ())):
                vars(holder).update({name: _moved(value, device) for name, value in vars(holder).items()})
        elif isinstance(leaf, torch.device):
            return device
        return leaf.to(device) if isinstance(leaf, torch.Tensor) and leaf.device.type != device.type else leaf

    with modes.suspended():
        return pytree.tree_map(move, tree)
