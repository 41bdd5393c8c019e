"""Puts a trainer on the fixed path for one call of `train`, `evaluate` or `predict`, and takes it off again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial

import torch
from datasets import Dataset
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer

from neuron_hf import log
from neuron_hf.backend import DEVICE
from neuron_hf.backend.transfer import download
from neuron_hf.distributed import barriers, data_ranks, fsdp, host_group
from neuron_hf.distributed.evaluation import Rounds
from neuron_hf.model import wrappers
from neuron_hf.model.inspection import Unsupported
from neuron_hf.monitoring.summary import SETTLING_STEPS
from neuron_hf.patching import overridden
from neuron_hf.trainer_patches import registry
from neuron_hf.trainer_patches.trainer import trl_trainers
from neuron_hf.trainer_patches.trainer.fixed import announcement, eligibility, evaluation, planning
from neuron_hf.trainer_patches.trainer.fixed.boundary import TrainerBoundary
from neuron_hf.trainer_patches.trainer.fixed.warm_up import warm_up
from neuron_hf.training import calls, own_forward
from neuron_hf.training.mixing import HOST

Method = Callable[..., object]

_ATTRIBUTE = "_neuron_boundary"

_drops_outputs: ContextVar[bool] = ContextVar("drops_outputs", default=False)


def boundary_of(trainer: Trainer) -> TrainerBoundary:
    """It outlives a run, as its programs do."""
    boundary = vars(trainer).get(_ATTRIBUTE)
    if boundary is None or (boundary.until_end is None and boundary.accelerator is not trainer.accelerator):
        boundary = vars(trainer)[_ATTRIBUTE] = TrainerBoundary(trainer)
    return boundary


@contextmanager
def _started(trainer: Trainer) -> Iterator[TrainerBoundary | None]:
    """None if the trainer is not on the device, cannot take the fixed path, or is on it already."""
    if trainer.args.device.type != DEVICE or eligibility.refusal(trainer) or boundary_of(trainer).until_end is not None:
        yield None
        return
    trl_trainers.drop_compile_wrappers(trainer)
    with eligibility.decided(trainer), (boundary := boundary_of(trainer)).running():
        yield boundary


@contextmanager
def entered(trainer: Trainer) -> Iterator[None]:
    with _started(trainer) as boundary, ExitStack() as stack:
        if boundary is not None:
            log.announce_once(f"{type(trainer).__name__} takes the fixed path")
            handler = trainer.callback_handler
            stack.enter_context(data_ranks.seen_as(tp_size=trl_trainers.tp_size(trainer)))
            stack.enter_context(overridden(trainer, **_methods(boundary)))
            stack.enter_context(overridden(handler, on_train_begin=partial(_begin, boundary, handler.on_train_begin)))
        elif trainer.args.device.type == DEVICE and (reason := eligibility.refusal(trainer)):
            log.announce_once(f"{type(trainer).__name__} runs in its own shapes, which all compile: {reason}")
            if trainer.args.world_size == 1 or registry.usable("host_collectives"):
                stack.enter_context(overridden(trainer, prediction_step=partial(_to_host, trainer.prediction_step)))
        yield


@contextmanager
def precomputing(trainer: Trainer, dataset: Dataset, batch_size: int) -> Iterator[None]:
    with _started(trainer), ExitStack() as stack:
        is_stream = not hasattr(dataset, "__len__")  # TRL refuses those, and says why
        if trainer.args.device.type == DEVICE and not (is_stream or eligibility.refusal(trainer)):
            boundary = boundary_of(trainer)
            planning.cover(
                boundary.plan, planning.open_plan(trainer, [dataset], batch_size, len(dataset) // batch_size)
            )
            stack.enter_context(boundary.in_step(planning.for_precomputing(trainer, dataset, batch_size)))
        yield


def compute_loss(
    original: Method,
    trainer: Trainer,
    model: nn.Module,
    inputs: object,
    return_outputs: bool = False,
    *a: object,
    **kw: object,
) -> object:
    """`Trainer`'s own. Where it hands on nothing but the model's loss, no logit at a pad can be read."""
    is_dropped = not return_outputs or (
        _drops_outputs.get() and "compute_loss" not in trl_trainers.own_methods(trainer)
    )
    is_dropped &= not return_outputs or trl_trainers.stock_class(trainer) is None
    is_plain = trainer.label_smoother is None and trainer.compute_loss_func is None
    has_labels = hasattr(inputs, "keys") and inputs.get("labels") is not None  # type: ignore[attr-defined]
    with calls.real_tokens_only(wrappers.core(model)) if is_dropped and is_plain and has_labels else nullcontext():
        return original(trainer, model, inputs, return_outputs, *a, **kw)


def _methods(boundary: TrainerBoundary) -> dict[str, Method]:
    trainer, kind = boundary.trainer, trl_trainers.kind_of(boundary.trainer)
    methods: dict[str, Method] = {
        "training_step": partial(_training_step, boundary, trainer.training_step),
        "prediction_step": partial(_prediction_step, boundary, trainer.prediction_step),
        "evaluation_loop": partial(_evaluation_loop, boundary, trainer.evaluation_loop),
        "get_batch_samples": partial(_get_batch_samples, boundary, trainer.get_batch_samples),
        "_get_num_items_in_batch": partial(_count_items, trainer._get_num_items_in_batch),
        "_maybe_log_save_evaluate": partial(_maybe_log, trainer, trainer._maybe_log_save_evaluate),
    }
    for name in ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"):
        methods[name] = partial(_get_dataloader, boundary, getattr(trainer, name))
    if kind in trl_trainers.GENERATING and not trainer.args.use_vllm:
        for name in ("_generate_single_turn", "_tool_call_loop", "rollout_func"):
            if getattr(trainer, name, None):
                methods[name] = partial(_generating, trainer, getattr(trainer, name), name == "_generate_single_turn")
    if kind == "distillation" and eligibility.foresight(trainer).training:
        methods["_get_last_hidden_state"] = partial(_completion_states, trainer._get_last_hidden_state)
    return methods


def _to_host(original: Method, *args: object, **kwargs: object) -> object:
    """Predictions are joined there, so that more batches compile nothing more."""
    return own_forward.to_host(original(*args, **kwargs))


def _begin(boundary: TrainerBoundary, original: Method, *args: object, **kwargs: object) -> object:
    """Only now are the batch size, the run's length and the model's wrappers settled."""
    trainer = boundary.trainer
    boundary.training, boundary.evaluation, open_plan = planning.for_run(trainer)
    planning.cover(boundary.plan, open_plan)
    log.announce(announcement.of(boundary))
    warm_up(boundary)
    data_ranks.share_generators(trl_trainers.tp_size(trainer))
    boundary.intercept(trainer.model)  # callbacks are handed our loaders, whose batches are on the host
    boundary.settled_at = trainer.state.global_step + SETTLING_STEPS + 1
    trainer._tr_loss = torch.zeros_like(trainer._tr_loss, device=HOST)  # so the sum and its NaN filter never wait
    return original(*args, **kwargs)


def _generating(trainer: Trainer, original: Method, autocasts: bool, *args: object, **kwargs: object) -> object:
    """With tools, ranks call `generate` different numbers of times, so they must meet around all of those calls."""
    from neuron_hf.generation import engine_for

    with ExitStack() as stack:
        with suppress(Unsupported):  # `generate` then says why it is stock's
            if host_group.is_distributed():
                stack.enter_context(engine_for(wrappers.core(trainer.model)).gathered())
        if autocasts:  # under PEFT, `generate` bypasses the forward that holds the autocast
            stack.enter_context(trainer.accelerator.autocast())
        return original(*args, **kwargs)


def _completion_states(original: Method, model: nn.Module, *args: object, **kwargs: object) -> object:
    with calls.real_tokens_only(wrappers.core(model)):
        return original(model, *args, **kwargs)


def _training_step(
    boundary: TrainerBoundary, original: Method, model: nn.Module, *args: object, **kwargs: object
) -> object:
    trainer = boundary.trainer
    if host_group.is_distributed():
        if trainer.state.global_step < boundary.settled_at:
            barriers.compile_barrier()  # the optimizer has just compiled
        if root := fsdp.root_of(model):
            root.set_requires_gradient_sync(True)  # putting it off would hold the whole model's gradients on each rank
    with boundary.in_step(boundary.training):
        return own_forward.to_host(original(wrappers.uncompiled(model), *args, **kwargs))


def _prediction_step(
    boundary: TrainerBoundary,
    original: Method,
    model: nn.Module,
    inputs: object,
    prediction_loss_only: bool,
    *args: object,
    **kwargs: object,
) -> object:
    is_stock = "prediction_step" not in trl_trainers.own_methods(boundary.trainer)
    token = _drops_outputs.set(bool(prediction_loss_only) and is_stock)
    try:
        with boundary.in_step(boundary.evaluation):
            inputs = own_forward.to_host(inputs)
            return _to_host(original, wrappers.uncompiled(model), inputs, prediction_loss_only, *args, **kwargs)
    finally:
        _drops_outputs.reset(token)


def _evaluation_loop(boundary: TrainerBoundary, original: Method, *args: object, **kwargs: object) -> object:
    trainer = boundary.trainer
    loader: DataLoader[object] = args[0] if args else kwargs.pop("dataloader")  # type: ignore[assignment]
    planned, dataset = boundary.evaluation.batches, getattr(loader, "dataset", None)
    if not (trainer.is_in_train and (planned or trainer.eval_dataset is not None)):  # data that no plan has seen
        phase, open_plan = planning.for_evaluation(trainer, dataset)
        planning.cover(boundary.plan, open_plan)
        if not (planned and planned.shapes and phase.batches):
            boundary.evaluation = phase
        elif phase.batches.shapes:
            planned.include(phase.batches.shapes[-1])
    weighs_rows = (
        eligibility.foresight(trainer).evaluation and trl_trainers.kind_of(trainer) not in trl_trainers.GENERATING
    )
    rounds = Rounds.of(loader) if weighs_rows else None
    with boundary.on_host(), ExitStack() as stack:
        if rounds is not None:
            step = partial(evaluation.weighted_step, trainer, rounds, trainer.prediction_step)
            stack.enter_context(overridden(trainer, prediction_step=step))
        return original(loader if rounds is None else rounds, *args[1:], **kwargs)


def _get_batch_samples(
    boundary: TrainerBoundary,
    original: Method,
    epoch_iterator: Iterator[object],
    num_batches: int,
    device: torch.device,
) -> object:
    is_own = "get_batch_samples" in trl_trainers.own_methods(boundary.trainer)  # it may call a model
    with boundary.in_step(boundary.training) if is_own else boundary.host_accelerator():
        return original(map(own_forward.to_host, epoch_iterator), num_batches, HOST)


def _count_items(original: Method, batch_samples: object, device: torch.device) -> object:
    return original(batch_samples, HOST)


def _get_dataloader(boundary: TrainerBoundary, original: Method, *args: object, **kwargs: object) -> object:
    with boundary.host_accelerator():
        return original(*args, **kwargs)


def _maybe_log(
    trainer: Trainer,
    original: Method,
    loss: torch.Tensor,
    norm: torch.Tensor | float | None,
    *args: object,
    **kwargs: object,
) -> object:
    if trainer.control.should_log and isinstance(norm, torch.Tensor) and not norm.is_cpu:
        (norm,) = download([norm])
    return original(loss, norm, *args, **kwargs)
