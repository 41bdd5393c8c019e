"""The boundary at each call of one Transformers model. It chooses the layout from the model and the call alone."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from neuron_hf import log
from neuron_hf.backend import DEVICE, modes, regions
from neuron_hf.distributed import fsdp, host_group
from neuron_hf.model import inspection, shards
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.precision import mixed_precision
from neuron_hf.model.recurrence import CACHE_NAMES
from neuron_hf.patching import overridden
from neuron_hf.training import arithmetic, late_cache, mixing, own_forward
from neuron_hf.training.deferred import deferred, device_tensors
from neuron_hf.training.deferred.head import keep_heads
from neuron_hf.training.head.split import Split
from neuron_hf.training.mixing import Mixing
from neuron_hf.training.rows import operations
from neuron_hf.training.rows.calls import Shared
from neuron_hf.training.scorer import IGNORED, Batch, Scorer
from neuron_hf.training.states import States

T = TypeVar("T")
Forward = Callable[..., Any]
Arguments = dict[str, Any]
# Answers a call from the scorer's own heads, or returns None. It may raise `Unsupported`.
Shortcut = Callable[[Scorer, Arguments], ModelOutput | None]

# These restate `position_ids` for kernels that we do not use.
_REDUNDANT = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_NEUTRAL = {"use_cache": False, "output_attentions": False, "output_hidden_states": False, "return_dict": True}
_FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "start_positions", "end_positions")

_reads_real_tokens: ContextVar[nn.Module | None] = ContextVar("reads_real_tokens", default=None)
# The model whose call is under way, and its backbone's output if the packed layout has computed that.
_inside: ContextVar[tuple["Calls | None", ModelOutput | None]] = ContextVar("inside", default=(None, None))


@contextmanager
def real_tokens_only(model: nn.Module) -> Iterator[None]:
    """The caller's promise that it reads nothing at masked positions, so these need not be computed."""
    token = _reads_real_tokens.set(model)
    try:
        yield
    finally:
        _reads_real_tokens.reset(token)


def read_batch(arguments: Arguments) -> tuple[Batch, Arguments]:
    """The tokens of a call, and those other arguments that change anything."""
    given = {
        name: value
        for name, value in arguments.items()
        if value is not None and value is not _NEUTRAL.get(name) and name not in _REDUNDANT
    }
    if "position_ids" not in given and any(arguments.get(name) is not None for name in _REDUNDANT):
        raise Unsupported("sequence boundaries come without position_ids")
    if "input_ids" not in given:
        raise Unsupported("it is given no token ids")
    return Batch(given.pop("input_ids"), given.pop("attention_mask", None), given.pop("position_ids", None)), given


def refuse_unknown(given: Mapping[str, object]) -> None:
    if given:
        raise Unsupported(f"it is given {', '.join(f'`{name}`' for name in sorted(given))}")


def through(root: Any, forward: Callable[[], T]) -> T:
    """As a forward of FSDP2's root, if there is one. Its hooks must not ask deferred tensors for their values."""
    held = []

    def work() -> list[Tensor]:
        held.append(forward())
        if root:
            keep_heads()  # FSDP2 frees what it has gathered
        return device_tensors(held) if root else []

    fsdp.through(root, work)
    return held.pop()


class Calls:
    def __init__(self, scorer: Scorer, new_mode: Callable[[], Mixing], shortcut: Shortcut | None = None) -> None:
        self.scorer, self.model = scorer, scorer.model
        self.is_in_step = False  # outside, the hooks of a sharded model's root are in force
        self._new_mode, self._shortcut = new_mode, shortcut
        self._has_shown_images = False

    def of_model(self, forward: Forward, *args: object, **kwargs: object) -> object:
        return self._call(self.model, forward, args, kwargs)

    def of_backbone(self, forward: Forward, *args: object, **kwargs: object) -> object:
        run = partial(self._backbone, self.model.base_model, forward)
        return run(*args, **kwargs) if self._is_inside() else self._call(self.model.base_model, run, args, kwargs)

    def of_decoder(self, forward: Forward, *args: object, **kwargs: object) -> object:
        """Some heads go past their base model, to the decoder in it."""
        run = partial(self._backbone, self.model.base_model.decoder, forward) if self._is_inside() else forward
        return run(*args, **kwargs)

    def _is_inside(self) -> bool:
        return _inside.get()[0] is self

    def _call(self, module: nn.Module, forward: Forward, args: tuple[object, ...], kwargs: Arguments) -> object:
        arguments, mode = _by_name(module, args, kwargs), mixing.current()
        names = ("input_ids", "inputs_embeds", self.model.main_input_name, "decoder_input_ids")
        inputs = next((arguments[x] for x in names if arguments.get(x) is not None), None)
        is_from_host = isinstance(inputs, Tensor) and inputs.is_cpu
        # A stock forward asks whether Dynamo is tracing, and changes globals that another thread's compile reads.
        with regions.lock, ExitStack() as stack:
            is_foreign = self.model.device.type != DEVICE or not isinstance(inputs, Tensor)
            is_foreign |= module is self.model and self._is_inside()  # under a script's wrapper
            if is_foreign or (mode is None and not is_from_host):
                return self._passed(forward, None, *args, **kwargs)
            if self.scorer.is_sharded and not self.is_in_step:
                return self._as_it_is(forward, args, kwargs, is_from_host)
            mode = mode or stack.enter_context(self._new_mode())
            args, kwargs = own_forward.to_host((args, kwargs))
            arguments = _by_name(module, args, kwargs)
            if module is self.model and (dtype := mixed_precision(module)):  # we are outside Accelerate's wrapper
                stack.enter_context(torch.autocast(DEVICE, dtype))
            try:
                self._keep_to_rows(arguments)
                with modes.suspended():
                    answer = self._shortcut(self.scorer, arguments) if self._shortcut and module is self.model else None
                    ready = None if answer is not None else self._packed(mode, arguments)
                if answer is not None:
                    return answer
            except Unsupported as reason:
                if shards.split_size(self.model) > 1:
                    self._announce(
                        f"run in their own shapes, which all compile: the model is split over ranks, and {reason}"
                    )
                    return through(self._root(), partial(self._as_it_is, forward, args, kwargs, True))
                self._announce(f"use the row layout: {reason}")
                arithmetic.totals[arithmetic.UNPACKED] += 1
                ready = None
            return self._own_forward(mode, module, forward, ready, args, kwargs)

    def _keep_to_rows(self, arguments: Arguments) -> None:
        """A batch of text alone among those with images would otherwise compile the packed layout too."""
        if _pixels(arguments):
            self._has_shown_images = shards.split_size(self.model) == 1
        elif self._has_shown_images:
            self.scorer.decline()
            raise Unsupported("other batches have images")

    def _root(self) -> Any:
        return fsdp.root_of(self.scorer.outermost) if host_group.is_distributed() else None

    def _announce(self, what: str) -> None:
        phase = "training" if self.model.training else "evaluation"
        log.announce_once(f"calls of {shards.own_class(self.model).__name__} in {phase} {what}")

    def _passed(self, forward: Forward, ready: ModelOutput | None, *args: object, **kwargs: object) -> object:
        token = _inside.set((self, ready))
        try:
            return forward(*args, **kwargs)
        finally:
            _inside.reset(token)

    def _as_it_is(self, forward: Forward, args: tuple[object, ...], kwargs: Arguments, is_from_host: bool) -> object:
        if is_from_host:
            return own_forward.call(partial(self._passed, forward, None), *args, **kwargs)
        with modes.suspended():
            return self._passed(forward, None, *args, **kwargs)

    def _own_forward(
        self,
        mode: Mixing,
        module: nn.Module,
        forward: Forward,
        ready: ModelOutput | None,
        args: tuple[object, ...],
        kwargs: Arguments,
    ) -> object:
        """If the backbone's output is `ready`, only the head and the loss are left to it."""
        arguments, config = _by_name(module, args, kwargs), self.model.config.get_text_config()
        is_never_masked = all(arguments.get(name) is None for name in ("attention_mask", "position_ids"))
        is_stock = ready is not None or not inspection.change_in(self.scorer.outermost)
        shared = Shared(is_stock, is_never_masked and not getattr(config, "sliding_window", None))
        if ready is None and is_stock:
            shared.real = self._read_positions(arguments)
            shared.may_repeat_images = any(map(_may_repeat, _pixels(arguments)))
        run = partial(self._passed, forward, ready, *args, **kwargs)
        with mixing.inside_a_model(mode, shared), ExitStack() as stack:
            if ready is None:
                return through(self._root(), run)
            if self._root():
                stack.callback(keep_heads)
            if self.scorer.is_sharded and isinstance(head := self.model.get_output_embeddings(), nn.Linear):
                stack.enter_context(overridden(head, _compiled_call_impl=partial(_sharded_logits, mode, head)))
            return run()

    def _read_positions(self, arguments: Arguments) -> Tensor | None:
        """The call's mask, if the caller has promised to read nothing that it hides."""
        ids, mask = arguments.get("input_ids"), arguments.get("attention_mask")
        if self.model.config.is_encoder_decoder or _reads_real_tokens.get() is not self.model or ids is None:
            return None
        head = {name: arguments.get(name) for name in _FOR_THE_HEAD}
        return mask if isinstance(mask, Tensor) and _needed(Batch(ids, mask), head, self.model) is not None else None

    def _backbone(self, backbone: PreTrainedModel, forward: Forward, /, *args: object, **kwargs: object) -> object:
        ready, arguments = _inside.get()[1], _by_name(backbone, args, kwargs)
        if mixing.current() is None or not _caches_unasked(backbone, arguments):
            return forward(*args, **kwargs) if ready is None else ready

        output = forward(*args, **kwargs | {"use_cache": False}) if ready is None else ready
        return late_cache.added(output, backbone, mixing.carried(forward), args, kwargs)

    def _packed(self, mode: Mixing, arguments: Arguments) -> ModelOutput:
        """The backbone's output, from tokens laid end to end."""
        config, backbone = self.model.config, self.model.base_model
        is_promised = _reads_real_tokens.get() is self.model
        try:
            batch, given = read_batch(arguments)
            head = {name: given.pop(name, None) for name in _FOR_THE_HEAD}
            routes = given.pop("output_router_logits", getattr(config.get_text_config(), "output_router_logits", False))
            refuse_unknown(given)
            if config.output_hidden_states or config.output_attentions or not config.return_dict:
                raise Unsupported("its config asks for more outputs")
            if _restarts(batch.position_ids) and (batch.attention_mask is not None or _may_cache(backbone, arguments)):
                raise Unsupported("its samples may attend to each other")
        except Unsupported:
            self.scorer.decline()
            raise
        batch = batch if is_promised and head["labels"] is None else batch.numbered()
        needed = _needed(batch, head, self.model) if is_promised else None
        hidden = self.scorer.hidden(batch, needed, routes, None if is_promised else mode.plan)
        self._announce("use the packed layout" + (", with the batch's own padding" if needed is None else ""))

        def states(pieces: tuple[Tensor, ...], shape: tuple[int, ...]) -> Tensor:
            return deferred(States(pieces, hidden.slot_of.flatten()), shape, pieces[0].dtype)

        outputs: Arguments = {"last_hidden_state": states(hidden.pieces, hidden.slot_of.shape)}
        if routes and hidden.router_logits:
            outputs["router_logits"] = tuple(states(each, (hidden.slot_of.numel(),)) for each in hidden.router_logits)
        return self.scorer.architecture.structure.output_class(**outputs)


def _by_name(module: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Arguments:
    names = list(inspect.signature(type(module).forward).parameters)[1:] if args else []
    return dict(zip(names, args, strict=False)) | kwargs


def _pixels(arguments: Arguments) -> list[Tensor]:
    return [x for name, x in arguments.items() if name.startswith("pixel_values") and isinstance(x, Tensor)]


def _may_repeat(pixels: Tensor) -> bool:
    if pixels.requires_grad:  # then each copy has a gradient of its own
        return False
    if pixels.ndim <= 3:  # patches, of which only the tower knows the images
        return True
    images = pixels.detach().flatten(end_dim=-4).float()
    return len({hash(image.numpy().tobytes()) for image in images}) < len(images)


def _restarts(positions: object) -> bool:
    return isinstance(positions, Tensor) and positions.ndim == 2 and bool((positions.diff() != 1).any())


def _may_cache(backbone: PreTrainedModel, arguments: Arguments) -> bool:
    """Whether stock would make a cache that the caller did not ask for."""
    is_recomputed = backbone.training and getattr(backbone, "gradient_checkpointing", False)
    is_unsaid = all(arguments.get(name) is None for name in ("use_cache", *CACHE_NAMES))
    return is_unsaid and not is_recomputed and bool(getattr(backbone.config.get_text_config(), "use_cache", False))


def _caches_unasked(backbone: PreTrainedModel, arguments: Arguments) -> bool:
    """With a cache, stock lets flattened samples attend to each other, so those keep theirs."""
    names = inspect.signature(type(backbone).forward).parameters
    if not (_may_cache(backbone, arguments) and ("use_cache" in names or ("kwargs" in names and "cache" in names))):
        return False
    is_encoder = not getattr(backbone.config, "is_decoder", True) or backbone.config.is_encoder_decoder
    is_tuple = arguments.get("return_dict") is False or not backbone.config.return_dict
    return not (is_encoder or is_tuple or _restarts(arguments.get("position_ids")))


def _needed(batch: Batch, head: Arguments, model: PreTrainedModel) -> Tensor | None:
    """The positions that are read under the promise. None if a masked one is among them."""
    ids, mask, labels = batch.input_ids, batch.attention_mask, head["labels"]
    if mask is not None and mask.shape != ids.shape:
        return None
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
    if labels is None:
        return real
    if not model.can_generate() or labels.shape != ids.shape or head["logits_to_keep"]:
        return None
    shifted = head["shift_labels"]
    needed = (nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED) if shifted is None else shifted) != IGNORED
    return None if needed.shape != ids.shape or (needed & ~real).any() else needed


def _sharded_logits(mode: Mixing, head: nn.Linear, hidden: Tensor) -> Tensor:
    """In the place of the head's whole call, whose hooks would gather the logits."""
    with modes.suspended():
        bias = None if head.bias is None else shards.local(head.bias)
        return operations.logits(mode.plan, hidden, shards.local(head.weight), bias, Split.of(head.weight))
