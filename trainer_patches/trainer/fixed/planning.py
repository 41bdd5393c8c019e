"""The plans of one phase of a run, training or evaluation, from the trainer's settings and data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from datasets import Dataset
from transformers import Trainer

from neuron_hf.distributed import host_group
from neuron_hf.model import origins, shards, wrappers
from neuron_hf.model.noise import has_dropout
from neuron_hf.shapes import lengths
from neuron_hf.shapes.cost_model import Work
from neuron_hf.shapes.lengths import Rollouts
from neuron_hf.shapes.plan import Plan
from neuron_hf.shapes.planner import Examples, Run, make_open_plan, make_plan
from neuron_hf.shapes.shape import MULTIPLE
from neuron_hf.shapes.work import work_of
from neuron_hf.trainer_patches.trainer import trl_trainers
from neuron_hf.trainer_patches.trainer.fixed import dataset_lengths, eligibility, passes
from neuron_hf.training.boundary import text_models

BACKWARD_PASSES = 2
REWARD_TEXT_GROWTH = 1.5  # a reward model has its own tokenizer and chat template
UNLIMITED_COMPLETION = 256  # with no limit set; the plan grows if they are longer
STREAMED_EVALUATION_BATCHES = 100


class Phase(NamedTuple):
    """Without a plan of its own, a call takes the run's open plan."""

    batches: Plan | None = None  # of the trained model, its reference and its teachers
    rewards: Plan | None = None  # of reward models
    generated_rows: int = 0
    prompts: Sequence[int] = ()  # the lengths of a sample, the longest last
    copies: int = 1  # of each prompt in a round
    has_images: bool = False


def multiple_of(trainer: Trainer) -> int:
    multiple = getattr(trainer.args, "pad_to_multiple_of", None)
    multiple = multiple if isinstance(multiple, int) and multiple > 0 else MULTIPLE
    ranks = shards.cp_size(wrappers.core(trainer.model))
    return math.lcm(multiple, 2 * ranks) if ranks > 1 else multiple  # the planner may halve it


def for_run(trainer: Trainer) -> tuple[Phase, Phase, Plan]:
    """Training, evaluation and the open plan. Ranks with different data still get one plan, so they warm up alike."""
    args, foreseen = trainer.args, eligibility.foresight(trainer)
    batches, size = trainer.state.max_steps * args.gradient_accumulation_steps, trainer._train_batch_size
    evaluates = trainer.eval_dataset is not None and (args.eval_strategy != "no" or args.eval_on_start)
    training = _phase(trainer, [trainer.train_dataset], size, batches, True, foreseen.training)
    evaluation = for_evaluation(trainer, trainer.eval_dataset, evaluation_rounds(trainer))[0] if evaluates else Phase()
    datasets = [trainer.train_dataset, *(_parts(trainer.eval_dataset) if trainer.eval_dataset is not None else [])]
    own = training, evaluation, open_plan(trainer, datasets, size, batches)
    first, second, third = zip(*(host_group.gather_objects(own) if host_group.is_distributed() else [own]), strict=True)
    training, evaluation = (max(each, key=lambda phase: _most_tokens(phase.batches)) for each in (first, second))
    return (
        training,
        evaluation,
        max(third, key=lambda plan: (plan.row_lengths[-1:], _most_tokens(plan), _most_tokens(plan.text))),
    )


def _most_tokens(plan: Plan | None) -> int:
    return max((shape.tokens for shape in plan.shapes), default=0) if plan else 0


def for_evaluation(trainer: Trainer, dataset: Dataset, rounds: int = 1) -> tuple[Phase, Plan]:
    parts, size = _parts(dataset), trainer.args.eval_batch_size
    batches = rounds * sum(_batches_in(trainer, part, size) for part in parts)
    phase = _phase(trainer, parts, size, batches, False, eligibility.foresight(trainer).evaluation)
    return phase, open_plan(trainer, parts, size, batches)


def for_precomputing(trainer: Trainer, dataset: Dataset, batch_size: int) -> Phase:
    if not eligibility.foresight(trainer).training:
        return Phase()
    kinds = dataset_lengths.of_scored_data(trainer, dataset, batch_size, shares=not has_dropout(trainer.model))
    return Phase(_plan(trainer, kinds, Run(_work(trainer), _batches_in(trainer, dataset, batch_size), 1, trains=False)))


def open_plan(trainer: Trainer, datasets: list[Dataset], size: int, batches: int) -> Plan:
    """For any call with rows of these datasets."""
    args = trainer.args
    if trl_trainers.kind_of(trainer) in trl_trainers.GENERATING:
        prompts = np.concatenate([dataset_lengths.prompt_lengths(trainer, dataset) for dataset in datasets])
        found = prompts + _longest_completion(trainer) * (2 if getattr(trainer, "tools", None) else 1)
        found += 2 * ((args.pad_to_multiple_of or 1) - 1)  # prompts and completions are padded apart
    elif trl_trainers.is_async(trainer):
        found, size = dataset_lengths.of_async_rollouts(trainer)
    else:
        limit, tokenize = getattr(args, "max_length", None), lengths.tokenizing(trainer.processing_class)
        found = np.concatenate([lengths.of_rows(dataset, limit, tokenize) for dataset in datasets])
        found = found.clip(max=limit) if limit and origins.home(trainer.data_collator).startswith("trl.") else found
        found = found * size if _flattens(trainer) else found
        found += getattr(args, "max_new_tokens", None) or 0
    tokens, patches = np.max([lengths.of_images(dataset, trainer.processing_class) for dataset in datasets], axis=0)
    tower = getattr(text_models(trainer.model)[0].config, "vision_config", None)
    sides = [getattr(tower, name, None) for name in ("image_size", "patch_size")]
    if tokens and not patches and all(isinstance(side, int) for side in sides):  # its images are of one size
        patches = (sides[0] // sides[1]) ** 2  # type: ignore[operator]
    found = found + tokens
    if frames := getattr(text_models(trainer.model)[0].config, "max_source_positions", None):  # of a speech encoder
        found = np.full_like(found, frames)
    found += max(
        (getattr(x, "num_virtual_tokens", 0) or 0 for x in getattr(trainer.model, "peft_config", {}).values()),
        default=0,
    )
    rows = 1 if _flattens(trainer) else size
    run = Run(_work(trainer), batches, 1 + BACKWARD_PASSES)
    plan = make_open_plan(np.maximum(found, patches), rows, run, multiple_of(trainer))
    if len(found) and patches > found.max():
        plan.text = make_open_plan(found, rows, run, multiple_of(trainer))
    return plan


def cover(plan: Plan, needed: Plan) -> None:
    """Models hold on to the run's open plan, so it changes in place. One that covers the new rows stays as it is."""
    if needed.shapes and needed.row_lengths[-1] > max(plan.row_lengths, default=0):
        vars(plan).update(vars(needed))
    elif plan.text and needed.shapes:
        cover(plan.text, needed.text or needed)


def _flattens(trainer: Trainer) -> bool:
    collator = trainer.data_collator
    return bool(getattr(collator, "padding_free", False) or getattr(collator, "return_position_ids", False))


def _parts(dataset: Dataset) -> list[Dataset]:
    return list(dataset.values()) if isinstance(dataset, dict) else [dataset]


def _work(trainer: Trainer) -> Work:
    return work_of(text_models(trainer.model)[0])


def evaluation_rounds(trainer: Trainer) -> int:
    if trainer.args.eval_strategy == "steps":
        return max(1, trainer.state.max_steps // max(1, trainer.state.eval_steps))
    return math.ceil(trainer.state.num_train_epochs) if trainer.args.eval_strategy == "epoch" else 1


def _longest_completion(trainer: Trainer) -> int:
    """`generation_kwargs` can overrule `max_completion_length`, except as the limit on a whole dialogue with tools."""
    own = getattr(getattr(trainer, "generation_config", None), "max_new_tokens", None)
    limit = trainer.args.max_completion_length
    return max(own or 0, (limit or 0) if own is None or getattr(trainer, "tools", None) else 0) or UNLIMITED_COMPLETION


def _batches_in(trainer: Trainer, dataset: Dataset, size: int) -> int:
    if not hasattr(dataset, "__len__"):
        return STREAMED_EVALUATION_BATCHES
    return math.ceil(len(dataset) / size / (trainer.args.world_size // trl_trainers.tp_size(trainer)))


def _plan(trainer: Trainer, kinds: Sequence[Examples], run: Run) -> Plan | None:
    return make_plan(kinds, run, multiple_of(trainer)) if kinds else None


def _phase(
    trainer: Trainer, datasets: list[Dataset], size: int, batches: int, training: bool, is_foreseen: bool
) -> Phase:
    generates = trl_trainers.kind_of(trainer) in trl_trainers.GENERATING
    if not (is_foreseen or generates):
        return Phase()
    each = passes.of_batch(trainer, training)
    run = Run(_work(trainer), batches, len(each) + BACKWARD_PASSES * training, passes.variants(trainer, each), training)
    shares = not (training and (has_dropout(trainer.model) or trainer.args.neftune_noise_alpha))
    if not generates:
        kinds = [
            kind for dataset in datasets for kind in dataset_lengths.of_scored_data(trainer, dataset, size, shares)
        ]
        return Phase(_plan(trainer, kinds, run))

    prompts = np.concatenate([dataset_lengths.prompt_lengths(trainer, dataset) for dataset in datasets])
    image_tokens = max(lengths.of_images(dataset, trainer.processing_class)[0] for dataset in datasets)
    prompts += image_tokens
    group = getattr(trainer, "num_generations" if training else "num_generations_eval", 1)
    # The rows of one round of generation are shuffled before they are dealt into batches.
    dealt = getattr(trainer.args, "steps_per_generation", trainer.args.gradient_accumulation_steps) if training else 1
    completion = _longest_completion(trainer)
    rollouts = Rollouts(prompts, size, group, math.gcd(size, group) if dealt == 1 else 1, completion)
    rewards, has_tools = [], bool(getattr(trainer, "tools", None))
    if trl_trainers.reward_models(trainer):
        texts = np.ceil((prompts + completion) * REWARD_TEXT_GROWTH).astype(int)
        rewards = [Examples.of_columns([texts], np.array([1]), size * dealt, repeats=group)]
    return Phase(
        _plan(trainer, rollouts.examples(shares), run) if is_foreseen else None,
        _plan(trainer, rewards, Run(run.work, batches // dealt, passes=1, trains=False)),
        size * dealt,
        (np.sort(prompts) + completion * has_tools).tolist(),
        1 if has_tools else math.gcd(size * dealt, group),
        image_tokens > 0,
    )
