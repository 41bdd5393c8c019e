"""Sets the boundary on the models of one run, whatever loop calls them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from neuron_hf import log
from neuron_hf.backend import modes
from neuron_hf.distributed import barriers, fsdp, host_group
from neuron_hf.model import inspection, interception, shards, wrappers
from neuron_hf.model.inspection import Unsupported
from neuron_hf.patching import overridden
from neuron_hf.shapes.plan import Plan
from neuron_hf.training import calls, mixing
from neuron_hf.training.calls import Calls, Shortcut
from neuron_hf.training.deferred import Deferred, device_tensors, filled
from neuron_hf.training.deferred.scores import Scores
from neuron_hf.training.mixing import Mixing
from neuron_hf.training.rows import blocks
from neuron_hf.training.rows.calls import Shared
from neuron_hf.training.scorer import Scorer


def text_models(model: nn.Module) -> list[PreTrainedModel]:
    """The outermost Transformers models in `model` that read tokens, or write them from speech."""
    if isinstance(model, PreTrainedModel):
        transcribes = model.main_input_name == "input_features" and model.can_generate()
        return [model] if model.main_input_name == "input_ids" or transcribes else []
    return [found for child in model.children() for found in text_models(child)]


def call_block(
    original: Callable[..., object], block: GradientCheckpointingLayer, *args: object, **kwargs: object
) -> object:
    """Any block that is called with host tensors, whichever model it belongs to."""
    mode = None if torch.compiler.is_dynamo_compiling() else mixing.current()
    hidden = args[0] if args else kwargs.get("hidden_states")
    if mode is None or not (isinstance(hidden, Tensor) and hidden.is_cpu) or _is_on_host(block):
        return original(block, *args, **kwargs)
    try:
        with modes.suspended():
            return blocks.call(mode.plan, mode.shared or Shared(), block, args, kwargs)
    except Unsupported as reason:
        log.announce_once(f"{shards.own_class(block).__name__} runs op by op, between host and device: {reason}")
    filled(hidden)
    with mixing.inside_a_model(mode, mode.shared or Shared()):
        return original(block, *args, **kwargs)


def _is_on_host(block: nn.Module) -> bool:
    return all(weight.is_cpu for weight in block.parameters())


class Boundary:
    def __init__(self, shortcut: Shortcut | None = None) -> None:
        self.plan = Plan()  # for every call that the run's own plans did not foresee
        self.until_end: ExitStack | None = None  # while the run is under way
        self._shortcut = shortcut
        self._calls: dict[nn.Module, Calls] = {}
        self._vocabularies: set[int] = set()

    def scorer(self, model: nn.Module) -> Scorer:
        """`model` is a Transformers model, perhaps in the wrappers of PEFT, DDP and compile."""
        core = wrappers.core(model)
        if core not in self._calls:
            self._calls[core] = Calls(Scorer(core, self.plan), self.new_mode, self._shortcut)
        scorer = self._calls[core].scorer
        if model is not core:
            scorer.outermost = wrappers.uncompiled(model)
        return scorer

    @contextmanager
    def running(self) -> Iterator[None]:
        """All that is set on the models is set once, and taken off at the end of this scope."""
        with ExitStack() as stack, overridden(self, until_end=stack), self.new_mode():
            yield

    def intercept(self, model: nn.Module) -> list[Calls]:
        """Call it before each step, since a script may have set another forward."""
        assert self.until_end is not None
        found = []
        for inner in text_models(model):
            self.scorer(model if inner is wrappers.core(model) else inner)
            found.append(own := self._calls[inner])
            interception.install(inner, self.until_end, own.of_model)
            if inner.base_model is not inner:
                interception.install(inner.base_model, self.until_end, own.of_backbone)
            if isinstance(decoder := getattr(inner.base_model, "decoder", None), PreTrainedModel):
                interception.install(decoder, self.until_end, own.of_decoder)
            if size := getattr(inner.get_output_embeddings(), "out_features", None):
                self._vocabularies.add(size)
        return found

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """What the script makes or moves for the device stays on the host, until it meets a weight."""
        with ExitStack() as stack:
            mode = mixing.current() or stack.enter_context(self.new_mode())
            stack.enter_context(overridden(mode, keeps_on_host=True, plan=self.plan))
            yield

    @contextmanager
    def step(
        self, plans: Mapping[nn.Module, Plan], wrapped: Iterable[nn.Module], head_plan: Plan | None = None
    ) -> Iterator[None]:
        """`plans` are for the calls of each model that ask for real tokens only."""
        with self.on_host(), overridden(mixing.current(), head_plan=head_plan), ExitStack() as stack:
            for model, plan in plans.items():
                for own in self.intercept(model):
                    own.scorer.plan = plan
                    stack.enter_context(overridden(own, is_in_step=True))
                if host_group.is_distributed() and (root := fsdp.root_of(model)):
                    stack.enter_context(fsdp.bypassed(root))
                    stack.callback(fsdp.reshard, model)  # callbacks and a reference's update see only shards
                    outer = cast(nn.Module, root)
                    if not isinstance(outer, PreTrainedModel) and inspection.change_in(outer):
                        # Its own forward may use weights of the root before it calls a Transformers model.
                        stack.enter_context(overridden(outer, forward=partial(_through, outer, outer.forward)))
            stack.callback(barriers.release)
            for wrapper in map(wrappers.uncompiled, wrapped):
                if isinstance(wrapper, DistributedDataParallel):
                    stack.enter_context(_replicated(wrapper))
            yield

    def new_mode(self) -> Mixing:
        return Mixing(self.plan, self._vocabularies)


def _through(root: nn.Module, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
    return calls.through(root, partial(forward, *args, **kwargs))


class _Hidden:
    """Takes deferred logits past DDP, which copies every tensor that it finds when it looks for unused weights."""

    def __init__(self, logits: Deferred) -> None:
        self.logits = logits


@contextmanager
def _replicated(wrapper: DistributedDataParallel) -> Iterator[None]:
    def hide(module: nn.Module, args: object, output: object) -> object:
        def box(tensor: Deferred) -> object:
            return _Hidden(tensor) if tensor.is_pending and isinstance(tensor.memory.value, Scores) else tensor

        leaves, structure = pytree.tree_flatten(output)
        boxed = [box(leaf) if isinstance(leaf, Deferred) else leaf for leaf in leaves]
        # DDP must still reach every weight. Device tensors stand for them, unread, through a host scalar.
        reached = device_tensors([each.logits for each in boxed if isinstance(each, _Hidden)])
        held.append(structure)
        return boxed, _Reaching.apply(*reached) if reached else None

    def show(module: nn.Module, args: object, output: tuple[list[object], object]) -> object:
        return pytree.tree_unflatten([x.logits if isinstance(x, _Hidden) else x for x in output[0]], held.pop())

    held: list[pytree.TreeSpec] = []
    with overridden(wrapper, device_ids=None), ExitStack() as stack:  # or DDP uploads the inputs
        if wrapper.find_unused_parameters and not wrapper.static_graph:
            stack.enter_context(wrapper.module.register_forward_hook(_only_within(wrapper, hide)))
            stack.enter_context(wrapper.register_forward_hook(show))
        yield


def _only_within(wrapper: nn.Module, hook: Callable[..., object]) -> Callable[..., object]:
    """A trainer also calls the module without its wrapper."""

    def within(*args: object) -> object:
        return hook(*args) if DistributedDataParallel._get_active_ddp_module() is wrapper else None

    return within


class _Reaching(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, *tensors: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)  # type: ignore[attr-defined]
