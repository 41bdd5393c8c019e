"""The passes that compile every planned shape of a trainer before its first step."""

import gc
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from transformers import Trainer

from neuron_hf import log
from neuron_hf.backend import errors, modes
from neuron_hf.distributed import barriers, fsdp
from neuron_hf.model import noise, wrappers
from neuron_hf.model.inspection import Unsupported
from neuron_hf.patching import overridden
from neuron_hf.shapes import warm_up as harness
from neuron_hf.shapes.shape import Shape
from neuron_hf.shapes.warm_up import Job
from neuron_hf.trainer_patches.trainer import trl_trainers
from neuron_hf.trainer_patches.trainer.fixed import passes, routing
from neuron_hf.trainer_patches.trainer.fixed.boundary import TrainerBoundary
from neuron_hf.trainer_patches.trainer.fixed.planning import Phase
from neuron_hf.training import calls, given_heads
from neuron_hf.training.boundary import text_models
from neuron_hf.training.scorer import Batch, Scorer

_SYNC = "SyncRefModelCallback"


def warm_up(boundary: TrainerBoundary) -> None:
    trainer = boundary.trainer
    jobs = [*_jobs(boundary, boundary.training, True), *_jobs(boundary, boundary.evaluation, False)]
    jobs += _generation_jobs(boundary)
    syncs = [callback for callback in trainer.callback_handler.callbacks if type(callback).__name__ == _SYNC]
    jobs += [partial(_sync_reference, callback, trainer) for callback in syncs]
    fsdp.reshard(trainer.model)
    try:
        harness.run(jobs, trainer.model, quiet=trainer.args.disable_tqdm or not trainer.is_local_process_zero())
    finally:
        barriers.release()
        fsdp.reshard(trainer.model)
    barriers.compile_barrier()


def _jobs(boundary: TrainerBoundary, phase: Phase, training: bool) -> Iterator[Job]:
    trainer = boundary.trainer
    each = passes.of_batch(trainer, training) if phase.batches else []
    if trl_trainers.kind_of(trainer) == "distillation":
        each = each[:1]  # its teachers run with it
    if plan := phase.batches:
        # The largest first: if memory is short, that shows before the others have been compiled.
        yield from (
            partial(_run_pass, boundary, phase, [x.length], one, training) for x in plan.shapes[::-1] for one in each
        )
        if training and len(plan.worst) > 1:
            yield partial(_try_the_worst_batch, boundary, phase, each[0])
    for model in trl_trainers.reward_models(trainer):
        if phase.rewards and text_models(model) and (scorer := boundary.reward_scorer(model)):
            for shape in reversed(phase.rewards.shapes):
                yield partial(_run_reward_model, boundary, phase, shape, scorer)


def _generation_jobs(boundary: TrainerBoundary) -> list[Job]:
    trainer, phases = boundary.trainer, (boundary.training, boundary.evaluation)
    if trl_trainers.kind_of(trainer) not in trl_trainers.GENERATING:
        return []
    if trainer.args.use_vllm:  # the check that follows each sync
        return [trainer.vllm_generation.warm_up] if hasattr(trainer.vllm_generation, "warm_up") else []
    from neuron_hf.generation import engine_for

    model = wrappers.core(trainer.model)

    def in_mode(training: bool, job: Job) -> None:
        model.train(training)
        job()

    # Completions are sampled through dropout in training, and without it in evaluation.
    modes = [True, False] if boundary.evaluation.generated_rows and noise.has_dropout(model) else [True]
    try:
        jobs = engine_for(model).prepare(
            trainer.generation_config,
            rows=max(phase.generated_rows for phase in phases),
            longest_prompt=max(length for phase in phases for length in phase.prompts[-1:]),
            prompts=boundary.training.prompts,
            copies=boundary.training.copies,
            with_images=boundary.training.has_images,
            dtype=torch.bfloat16 if trainer.args.bf16 else model.dtype,
            steps=trainer.state.max_steps,
        )
    except Unsupported:  # `generate` will say why it is stock's
        return []
    return [partial(in_mode, training, job) for training in modes for job in jobs]


def _sync_reference(callback: Any, trainer: Trainer) -> None:
    """TRL's update of the reference model, on one spare tensor of each kind."""
    kinds = {(weight.shape, weight.dtype): weight for weight in trainer.model.parameters()}
    for weight in kinds.values():
        source, target = (torch.nn.ParameterList([torch.empty_like(weight)]) for _ in range(2))
        callback.sync_target_model(source, target, trainer.args.ref_model_mixup_alpha)


def _small_batch(scorer: Scorer) -> Batch:
    """Of distinct tokens, so that no gradient is zero, and a check of the compiler has something to compare."""
    ids = torch.tensor([[token for token in range(5) if token != scorer.model.config.pad_token_id][:4]])
    return Batch(ids, torch.ones_like(ids))


def _try_the_worst_batch(boundary: TrainerBoundary, phase: Phase, one: passes.Pass) -> None:
    """It compiles nothing. It may be far beyond any batch that will come, and so must not stop the run."""
    assert phase.batches is not None
    try:
        with errors.raised_in_place():
            return _run_pass(boundary, phase, phase.batches.worst, one, True)
    except torch.OutOfMemoryError:
        if boundary.scorer(one.model).is_sharded:  # its collectives were cut off half-way
            raise
    gc.collect()  # the error's frames hold the tensors of the pass
    log.warn_once(
        f"the largest batch that the data allows, of {sum(phase.batches.worst)} tokens, does not fit in memory. It is "
        "rare, so the run goes on and fails only if one comes. Lower the batch size or `max_length` to be safe"
    )


def _run_pass(boundary: TrainerBoundary, phase: Phase, rows: list[int], one: passes.Pass, training: bool) -> None:
    trainer, scorer = boundary.trainer, boundary.scorer(one.model)
    trainer.model.train(training)
    offloading = getattr(trainer, "maybe_activation_offload_context", nullcontext()) if training else nullcontext()
    with (
        boundary.in_step(phase),
        overridden(phase.batches, least=rows),
        torch.set_grad_enabled(one.with_gradients),
        one.context(),
        offloading,
    ):
        loss = _loss(boundary, scorer, one)
        if one.with_gradients and scorer.is_sharded:
            loss.backward()  # FSDP2 reduces what has been accumulated
        elif one.with_gradients:  # nothing is accumulated, so not even a hook on autograd's own nodes fires
            torch.autograd.grad(loss, [x for x in trainer.model.parameters() if x.requires_grad], allow_unused=True)


def _loss(boundary: TrainerBoundary, scorer: Scorer, one: passes.Pass) -> torch.Tensor:
    batch, kind = _small_batch(scorer), trl_trainers.kind_of(boundary.trainer)
    if kind == "distillation":
        return _distillation_loss(boundary, scorer, batch)
    with boundary.accelerator.autocast(), modes.suspended():
        if kind == "reward":
            return scorer.row_scores(batch).sum()
        options = routing.head_options(scorer.model)
        scores = scorer.token_scores(batch, batch.input_ids[:, 1:], options, one.with_balancing_loss)
    return scores["log_probs"].sum() + scores.get("aux_loss", 0)


def _distillation_loss(boundary: TrainerBoundary, student: Scorer, batch: Batch) -> torch.Tensor:
    trainer, ids = boundary.trainer, batch.input_ids

    def side(scorer: Scorer) -> given_heads.GivenHead:
        with boundary.accelerator.autocast(), calls.real_tokens_only(scorer.model):
            hidden = scorer.model.base_model(input_ids=ids, attention_mask=batch.attention_mask, use_cache=False)[0]
        head = scorer.model.get_output_embeddings()
        return given_heads.GivenHead(hidden[0], head.weight, head.bias, *scorer.architecture.structure.logits)

    mine, loss = side(student), torch.zeros(())
    for teacher in trl_trainers.teachers(trainer):
        with torch.no_grad():
            theirs = side(boundary.scorer(teacher.eval()))
        loss = loss + given_heads.divergence(mine, theirs, beta=trainer.beta, temperature=trainer.temperature)[0].sum()
    return loss


def _run_reward_model(boundary: TrainerBoundary, phase: Phase, shape: Shape, scorer: Scorer) -> None:
    only_this = overridden(phase.rewards, least=[shape.length])
    with boundary.in_step(phase), only_this, torch.inference_mode():
        batch = _small_batch(scorer)
        scorer.outermost(input_ids=batch.input_ids, attention_mask=batch.attention_mask)
