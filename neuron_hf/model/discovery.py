"""Finds the parts of a decoder by watching a miniature of it run, and checks that its tokens can be packed.

Nothing here knows a family by name, touches the user's model or the device, or draws from the user's generators.
"""

import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from neuron_hf.model import experts, miniature, origins, self_check
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.recurrence import is_recurrent
from neuron_hf.model.structure import REQUESTS, Attention, Logits, Router, Structure
from neuron_hf.patching import overridden

_WATCHED = "neuron_hf_watched"
_FAR = 2**18 + 11  # a position beyond any window
# A layer of another type may attend as these do to a few tokens, and otherwise to many.
_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}
# These change between calls, and never what the layers do.
_PASSING = ("use_cache", "output_router_logits", "architectures", "dtype", "transformers_version")

_found: dict[tuple[type, str], Structure | str] = {}
_lock = threading.Lock()


def structure_of(cls: type[PreTrainedModel], config: PreTrainedConfig) -> Structure:
    """Raises `Unsupported`."""
    key = cls, _settings(config)
    with _lock:
        if key not in _found:
            try:
                with miniature.on_host(), torch.random.fork_rng(devices=[]):
                    _found[key] = _discover(cls, config)
            except Unsupported as reason:
                _found[key] = f"{cls.__name__} cannot be packed: {reason}"
            except Exception as error:  # any model's code may run here, on arguments that it did not expect
                _found[key] = f"{cls.__name__} cannot be packed: a trial ended in {error!r:.200}"
    if isinstance(found := _found[key], str):
        raise Unsupported(found)
    return found


def check_causal(decoder: PreTrainedModel) -> None:
    """Raises `Unsupported` if tokens that are added on the right would change the result for those before them."""
    config, states = decoder.config, list(map(vars, decoder.modules()))
    is_causal = all(state.get("is_causal") is not False for state in (vars(config), *states))
    if not is_causal or getattr(config, "use_bidirectional_attention", False) not in (None, False, "vision"):
        raise Unsupported("the decoder attends in both directions")
    for state in states:
        kinds = state.get("rope_type", ())
        for kind in [kinds] if isinstance(kinds, str) else dict(kinds).values():
            if "dynamic" in kind or kind == "longrope":
                raise Unsupported(f"`{kind}` rotary embeddings depend on the padded length")


def own_classes(layer: nn.Module) -> frozenset[type]:
    kinds = {cls for part in layer.modules() for cls in type(part).__mro__}
    return frozenset(cls for cls in kinds if origins.is_model_code(cls.__module__))


def own_scales(model: PreTrainedModel) -> dict[str, float]:
    return {name: x for name, x in vars(model).items() if type(x) is float and re.search("logit|scal|multipl", name)}


def _placeholders(config: PreTrainedConfig) -> tuple[int, ...]:
    named = (x for name, x in vars(config).items() if re.search("(image|video|audio)_token_(id|index)$", name))
    return tuple(token for token in named if type(token) is int)


def _settings(config: PreTrainedConfig) -> str:
    values = (item for item in vars(config).items() if item[0] not in _PASSING)
    return repr([(name, _settings(x) if isinstance(x, PreTrainedConfig) else x) for name, x in values])


def _discover(cls: type[PreTrainedModel], config: PreTrainedConfig) -> Structure:
    text = config.get_text_config()
    if config.is_encoder_decoder:
        raise Unsupported("it has an encoder")
    generator = torch.Generator().manual_seed(0)
    model = miniature.of_config(cls, config, generator)
    for part in _configs(model):
        vars(part).update({name: False for name in ("use_cache", "output_router_logits") if name in vars(part)})
        if getattr(part, "pad_token_id", 0) is None:  # a classifier takes no batch without one
            part.pad_token_id = 0
    decoder, layers = _decoder(model)
    check_causal(decoder)
    if not all(experts.are_static(part) for part in layers.modules() if experts.are_stacked(part)):
        raise Unsupported("its experts are of a kind that has no static form")
    sample = self_check.Sample.of(model, generator)
    run = _watched_run(model, decoder, layers, sample)
    attention = _attention(decoder, layers, sample)
    kinds = zip(getattr(text, "layer_types", None) or (), attention, strict=False)
    if unknown := {kind for kind, attends in kinds if attends} - _LAYER_TYPES:
        raise Unsupported(f"it has layers of type {sorted(unknown)}")
    states = self_check.packed(decoder, layers, sample, run.states, attention)
    with overridden(model.base_model, forward=lambda *_, **__: run.output):
        logits = _head(model, sample, run.states[-1])
    paths = {part: path for path, part in decoder.named_modules()}
    return Structure(
        decoder=next(path for path, part in model.base_model.named_modules() if part is decoder),
        layers=paths[layers],
        tail=tuple(paths[part] for part in run.tail),
        classes=tuple(map(own_classes, layers)),
        attention=attention,
        states=states,
        logits=logits,
        scales=own_scales(model),
        placeholders=() if decoder is model.base_model else _placeholders(config),
        router=_router(decoder),
        positions=getattr(text, "max_position_embeddings", None) if run.looks_up_positions else None,
        output_class=type(run.output),
    )


def _configs(model: nn.Module) -> list[PreTrainedConfig]:
    held = (vars(part).get("config") for part in model.modules())
    return list({id(config): config for config in held if isinstance(config, PreTrainedConfig)}.values())


def _decoder(model: PreTrainedModel) -> tuple[PreTrainedModel, nn.ModuleList]:
    """The innermost model that holds the token embedding, and its list of layers."""
    embedding = model.get_input_embeddings()
    holders = [x for x in model.base_model.modules() if isinstance(x, PreTrainedModel) and embedding in x.modules()]
    lists = [x for x in holders[-1].children() if isinstance(x, nn.ModuleList) and len(x)] if holders else []
    lists = [x for x in lists if all(isinstance(layer, GradientCheckpointingLayer) for layer in x)]
    if len(lists) != 1 or embedding not in holders[-1].children():
        raise Unsupported("it is not one list of layers over an embedding")
    return holders[-1], lists[0]


class _Run(NamedTuple):
    states: list[Tensor]  # what enters the first layer, what leaves each, and what leaves the base model
    tail: list[nn.Module]
    looks_up_positions: bool
    output: ModelOutput  # of the base model


@contextmanager
def _calls(modules: list[nn.Module]) -> Iterator[list[tuple[nn.Module, Any, Any]]]:
    """Each call of these, with its first argument and its output."""
    calls: list[tuple[nn.Module, Any, Any]] = []
    with ExitStack() as stack:
        for module in modules:
            hook = module.register_forward_hook(lambda part, args, out: calls.append((part, (*args, None)[0], out)))
            stack.enter_context(hook)
        yield calls


def _watched_run(
    model: PreTrainedModel, decoder: PreTrainedModel, layers: nn.ModuleList, sample: self_check.Sample
) -> _Run:
    with _calls([*decoder.children(), *layers, model.base_model]) as calls:
        model(input_ids=sample.ids, attention_mask=sample.mask, **REQUESTS)
    steps = [call for call in calls if call[0] in layers]
    if [layer for layer, _, _ in steps] != list(layers):
        raise Unsupported("it does not run each layer once, in order")
    states = [steps[0][1], *(output for _, _, output in steps)]
    if not all(isinstance(x, Tensor) and x.shape[:-1] == sample.ids.shape for x in states):
        raise Unsupported("its layers hand on more than one hidden state for each token")
    if any(given is not before for (_, given, _), before in zip(steps, states, strict=False)):
        raise Unsupported("it changes the hidden states between its layers")
    if (output := next((output for part, _, output in calls if part is model.base_model), None)) is None:
        raise Unsupported("its head does not call its base model")
    if "last_hidden_state" not in output:
        raise Unsupported("it has no base model apart from its head")
    last, called = output.last_hidden_state, [part for part, _, _ in calls]
    tail = [call for call in calls[called.index(layers[-1]) + 1 :] if call[0] is not model.base_model]
    links = zip([states[-1], *(result for _, _, result in tail)], [*(given for _, given, _ in tail), last], strict=True)
    if not all(_is_same(*link) for link in links) or any(called.count(part) > 1 for part, _, _ in tail):
        raise Unsupported("more than a chain of modules follows its last layer")
    looked_up = [given for part, given, _ in calls if part is model.get_input_embeddings()]
    if len(looked_up) != 1 or not _is_same(sample.ids, looked_up[0]):
        raise Unsupported("it does not look up its token ids once, as they are")
    tables = {part for part, _, _ in calls if isinstance(part, nn.Embedding)} - {model.get_input_embeddings()}
    is_rotary = any("rope_type" in vars(part) for part in decoder.modules())
    return _Run([*states, last], [part for part, _, _ in tail], bool(tables) and not is_rotary, output)


def _is_same(tensor: Tensor, of: object) -> bool:
    return isinstance(of, Tensor) and of.shape == tensor.shape and torch.equal(of, tensor)


def _window(*, mask_function: Callable[..., Tensor], **_: object) -> Callable[[], int | None]:
    """Takes the place of a mask, so code that would change one fails. Only the masks in use are measured."""

    def measured() -> int | None:
        keys, zero, counts = torch.arange(_FAR + 64), torch.tensor(0), set()
        for query in (_FAR, _FAR + 1):
            seen = mask_function(zero, zero, torch.tensor(query), keys)
            count = int(seen.sum())
            if not (count and seen[query + 1 - count : query + 1].all()):
                raise Unsupported("a token attends to others than those just before it")
            counts.add(None if count > query else count)
        if len(counts) > 1:
            raise Unsupported("it attends in chunks")
        return counts.pop()

    return functools.cache(measured)


def _noted(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, neuron_notes: Any, **_: object
) -> tuple[Tensor, None]:
    if not callable(attention_mask) or key.size(2) != query.size(2):
        raise Unsupported("it builds its own attention mask")
    neuron_notes.append(Attention(attention_mask(), query.size(1), key.size(1), key.size(3), value.size(3)))
    return query.new_zeros(len(query), query.size(2), query.size(1), value.size(3)), None


AttentionInterface.register(_WATCHED, _noted)
AttentionMaskInterface.register(_WATCHED, _window)


def _attention(
    decoder: PreTrainedModel, layers: nn.ModuleList, sample: self_check.Sample
) -> tuple[Attention | None, ...]:
    """A window is read from the rule that builds a layer's mask, since families name and apply theirs in many ways."""
    notes: list[Attention] = []
    so_far = [0]  # after each layer
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(lambda *_: so_far.append(len(notes))))
        for config in _configs(decoder):
            stack.enter_context(overridden(config, _attn_implementation_internal=_WATCHED))
        try:
            decoder(input_ids=sample.ids, attention_mask=sample.mask, neuron_notes=notes, **REQUESTS)
        except (TypeError, AttributeError, KeyError) as error:
            raise Unsupported("its attention is not all through Transformers' attention interface") from error
    by_layer = [notes[start:stop] for start, stop in itertools.pairwise(so_far)]
    if any(len(own) + is_recurrent(layer) > 1 for own, layer in zip(by_layer, layers, strict=True)):
        raise Unsupported("a layer attends twice, or also recurs")
    return tuple(own[0] if own else None for own in by_layer)


def _head(model: PreTrainedModel, sample: self_check.Sample, hidden: Tensor) -> Logits:
    """Checks what the packed layout assumes of the head: a classifier's pooling, or an LM's logits and loss."""
    ids, mask = sample.ids, sample.mask

    def call(**arguments: object) -> Any:
        return model(input_ids=ids, attention_mask=mask, **REQUESTS, **arguments)

    is_classifier = type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "score")
    if is_classifier and not self_check.agree(call().logits, model.score(hidden)[:, -1]):
        raise Unsupported("it does not score a row by its last token")
    if not (model.can_generate() and (head := model.get_output_embeddings())):
        return Logits()
    if type(head) is not nn.Linear:
        raise Unsupported("its LM head is more than a projection")
    raw = head(hidden)

    def logit(size: float) -> float:
        with overridden(head, forward=lambda values: values.new_full((*values.shape[:-1], 1), size)):
            return float(call().logits.abs().max())

    with _calls([head]) as calls, overridden(model, training=True):  # some add to the loss only then
        output = call(labels=(labels := ids.masked_fill(mask == 0, -100)))
    factor = float(calls[0][1].double().norm() / hidden.double().norm())  # some scale the hidden states instead
    slope, largest = logit(2.0**-40) * 2.0**40, logit(2.0**40)
    softcap = None if largest > slope * 2.0**39 else largest
    scale = factor * slope if abs(factor * slope - 1) > 1e-6 else 1.0
    expected = raw * scale if softcap is None else (raw * scale / softcap).tanh() * softcap
    if (abs(factor - 1) > 1e-6 and head.bias is not None) or not self_check.agree(output.logits, expected):
        raise Unsupported("its logits are more than a scaled and capped projection")
    if not self_check.agree(output.loss, nn.functional.cross_entropy(expected[:, :-1].mT, labels[:, 1:])):
        raise Unsupported("its loss is not that of the next token")
    return Logits(scale, softcap)


def _router(decoder: PreTrainedModel) -> Router | None:
    recorder = decoder.can_record_outputs.get("router_logits")
    cls = getattr(recorder, "target_class", None)
    is_by_class = cls and not (recorder.layer_name or recorder.class_name)
    return Router(cls, recorder.index) if is_by_class and isinstance(cls, type) else None
