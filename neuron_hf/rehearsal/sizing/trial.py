"""Runs a recipe's trainer for two steps on shapes-only tensors, as the first rank of its hardware.

It uses up a process.
"""

import dataclasses
import os
from collections.abc import Callable, Sized
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import yaml
from accelerate.commands import launch

from neuron_hf import backend
from neuron_hf.backend.emulator.shapes_only import fake_group, meta_tensors
from neuron_hf.backend.emulator.shapes_only.allocator import Memory
from neuron_hf.errors import UsageError
from neuron_hf.generation import engine
from neuron_hf.generation.runner import Runner
from neuron_hf.model import quantized
from neuron_hf.model.architecture import packs
from neuron_hf.model.structure import of_first_layer
from neuron_hf.patching import wrap
from neuron_hf.recipes import runner
from neuron_hf.recipes.catalog import Recipe
from neuron_hf.recipes.declared import REWARDED
from neuron_hf.rehearsal.sizing import loading, meter, synthetic
from neuron_hf.rehearsal.sizing.results import CACHE, Trial
from neuron_hf.rehearsal.sizing.timing import Load
from neuron_hf.shapes import cost_model
from neuron_hf.shapes.work import work_of
from neuron_hf.trainer_patches.trainer.fixed import passes
from neuron_hf.trainer_patches.trainer.trl_trainers import GENERATING
from neuron_hf.training import keeping, layout
from neuron_hf.training.boundary import text_models

STEPS = 2  # the optimizer's state is there only from the second on
MOST_MICRO_BATCHES = 2  # the second meets the gradients of the first, and later ones are like it
# Left at TRL's defaults: they would reach outside the trial, or need the job's own tokenizer, data or servers.
_DROPPED = """
    resume_from_checkpoint push_to_hub hub_model_id load_best_model_at_end enable_jit_checkpoint eval_on_start
    eval_delay logging_dir log_completions log_completions_hub_repo dataloader_num_workers dataloader_prefetch_factor
    dataloader_persistent_workers dataset_num_proc dataset_kwargs dataset_text_field chat_template_path eos_token
    pad_token assistant_only_loss completion_only_loss reward_weights use_vllm model_revision
    trust_remote_code auto_find_batch_size ddp_backend teacher_model_revision
"""
_SETTINGS = """
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps
    steps_per_generation num_generations num_generations_eval
"""


class Built(NamedTuple):
    trainer: Any
    config: transformers.PreTrainedConfig
    settings: dict[str, int]
    notes: list[str]


def join(recipe: Recipe, folder: Path) -> Memory:
    """Makes this process the job's first rank."""
    memory = Memory(meter.part_of_caller)
    meta_tensors.install(memory)
    os.environ[keeping.SETTING] = "1"  # what a job needs is sized, not what it would keep in memory that is spare
    if recipe.hardware.cores > 1:
        os.environ.update(_launch_variables(recipe, folder))
        fake_group.join(recipe.hardware.cores, recipe.hardware.cores_per_node)
    loading.skip(transformers.PreTrainedModel)
    # The made-up rows are all alike, and would be computed once.
    wrap(layout, "grow_trees", lambda original, spans, _, limits: original(spans, None, limits), ExitStack())
    return memory


def build(recipe: Recipe, folder: Path, prompt_tokens: int) -> Built:
    name, revision = recipe.arguments["model_name_or_path"], recipe.arguments.get("model_revision")
    config = synthetic.read_config(name, recipe.model_config, revision)
    parsed = runner.parse(_confined(recipe, synthetic.write_model(config, folder / "model"), folder))
    args = parsed.training
    settings = {name: getattr(args, name) for name in _SETTINGS.split() if hasattr(args, name)}
    options: dict[str, object] = {"processing_class": synthetic.tokenizer()}
    if recipe.trainer in REWARDED:
        options["reward_funcs"] = _rewards(parsed.script.reward_model_name_or_path, folder)
    if recipe.trainer == "distillation":
        options["teacher_model"] = _teachers(args.teacher_model_name_or_path, folder)
    if recipe.trainer in GENERATING:
        args.max_completion_length = args.max_completion_length or synthetic.UNLIMITED_LENGTH
        settings["max_completion_length"] = args.max_completion_length
    else:  # the rounds of generation, and so the cache, follow from this number
        args.gradient_accumulation_steps = min(args.gradient_accumulation_steps, MOST_MICRO_BATCHES)
        settings["max_length"] = args.max_length or synthetic.UNLIMITED_LENGTH
    data = synthetic.longest_data(recipe.trainer, args, config, prompt_tokens)
    if data.collator:
        options["data_collator"] = data.collator
    evaluates = args.eval_strategy != "no"
    trainer = runner.build_trainer(recipe, parsed, data.rows, data.rows if evaluates else None, **options)
    notes = [f"for the memory, {data.assumption}"]
    if recipe.arguments.get("use_vllm"):
        trainer.model.generate = _generated_elsewhere
        notes.append("vLLM generates on other cores, which are not sized")
    if hasattr(config, "vision_config") and not data.collator:
        notes.append("there are no images, which are sized only for SFT of Qwen2-VL")
    return Built(trainer, config, settings, notes)


def run(recipe: Recipe, folder: Path, prompt_tokens: int) -> Trial:
    memory = join(recipe, folder)
    if recipe.trainer in GENERATING:
        _shorten_generation(memory, ExitStack())
    trainer, config, settings, notes = build(recipe, folder, prompt_tokens)
    _repeat_rows(trainer, recipe.hardware.data_ranks)
    trainer.add_callback(meter.Meter(memory, trainer))
    trainer.train()
    settings["gradient_checkpointing"] = trainer.model.is_gradient_checkpointing
    parameters = quantized.count_weights(trainer.model)
    return Trial(
        memory.parts_at_peak(),
        memory.peak.phase,
        parameters,
        settings,
        _tp_sizes(config),
        tuple(notes),
        _cp_sizes(config, trainer.args),
        _ep_sizes(config, recipe),
        _load(recipe, trainer, settings, prompt_tokens),
    )


def _load(recipe: Recipe, trainer: Any, settings: dict[str, int], prompt_tokens: int) -> Load:
    args, model = trainer.args, text_models(trainer.model)[0]
    config, work = of_first_layer(model.config.get_text_config()), work_of(model)
    heads = getattr(config, "num_attention_heads", None) or 1
    others = [one for one in passes.of_batch(trainer, True) if not one.with_gradients]
    backward = 1 if recipe.arguments.get("use_peft") else 2  # a frozen weight needs no gradient
    completion, rounds = settings.get("max_completion_length", 0), getattr(args, "num_iterations", 1)
    dealt = settings.get("steps_per_generation", settings["gradient_accumulation_steps"])
    programs = backend.programs()
    graphs = [program.nodes for program in programs if program.kind == "graph"]
    return Load(
        work=work,
        head_weights=0 if recipe.trainer == "reward" else config.vocab_size * config.hidden_size,
        trained_weights=sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad),
        cached_values=2 * work.attention_width * (getattr(config, "num_key_value_heads", None) or heads) / heads,
        forwards=1 + backward + settings["gradient_checkpointing"] + len(others),
        sequences=2 if recipe.trainer in ("dpo", "reward") else 1,
        length=settings.get("max_length", prompt_tokens),
        completion=0 if recipe.arguments.get("use_vllm") else completion // rounds,
        scored_completion=completion,
        generated_rows=settings["per_device_train_batch_size"] * dealt,
        group=settings.get("num_generations", 1) * rounds,
        compile_seconds=cost_model.compile_seconds(
            op_programs=len(programs) - len(graphs), graphs=len(graphs), graph_nodes=sum(graphs)
        ),
    )


def _tp_sizes(config: transformers.PreTrainedConfig) -> tuple[int, ...]:
    """Experts are not split, and they are most of a model that has them."""
    splits = config.base_model_tp_plan and not hasattr(config, "num_experts_per_tok") and packs(config)
    heads = getattr(of_first_layer(config), "num_key_value_heads", 1) if splits else 1
    return tuple(size for size in (1, 2, 4, 8) if heads % size == 0)


def _cp_sizes(config: transformers.PreTrainedConfig, args: object) -> tuple[int, ...]:
    """Those that leave each rank a stretch worth a pass."""
    length = getattr(args, "max_completion_length", None) or getattr(args, "max_length", None) or 0
    heads = of_first_layer(config).num_attention_heads if config.base_model_tp_plan and packs(config) else 1
    return tuple(size for size in (1, 2, 4, 8, 16, 32) if size == 1 or (heads % size == 0 and length >= 2048 * size))


def _ep_sizes(config: transformers.PreTrainedConfig, recipe: Recipe) -> tuple[int, ...]:
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    spreads = (
        experts and recipe.trainer not in GENERATING and getattr(config, "base_model_ep_plan", None) and packs(config)
    )
    return tuple(size for size in (1, 2, 4, 8) if (experts if spreads else 1) % size == 0)  # type: ignore[operator]


def _confined(recipe: Recipe, model: str, folder: Path) -> Recipe:
    arguments = {name: value for name, value in recipe.arguments.items() if name not in _DROPPED.split()}
    arguments |= {"model_name_or_path": model, "output_dir": str(folder / "output"), "max_steps": STEPS}
    arguments |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    if recipe.trainer in REWARDED:
        arguments["reward_funcs"] = ["accuracy_reward"]  # for the parser alone
    if arguments.get("eval_strategy", "no") != "no":
        arguments |= {"eval_strategy": "steps", "eval_steps": STEPS}
    return dataclasses.replace(recipe, arguments=arguments)


def _launch_variables(recipe: Recipe, folder: Path) -> dict[str, str]:
    """Those that `accelerate launch` would give a rank."""
    (path := folder / "accelerate.yaml").write_text(yaml.safe_dump(recipe.accelerate_config))
    args, *_ = launch._validate_launch_command(
        launch.launch_command_parser().parse_args([f"--config_file={path}", "-"])
    )
    args.num_machines, args.machine_rank = 2, 1  # the first machine would check that its port is free
    return launch.prepare_multi_gpu_env(args)


def _repeat_rows(trainer: transformers.Trainer, replicas: int) -> None:
    """After TRL has prepared them, so that a thousand ranks' worth of rows is only a list of indices."""
    args = trainer.args
    a_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * replicas
    counts = {"train_dataset": STEPS * max(a_step, getattr(args, "generation_batch_size", 0))}
    counts["eval_dataset"] = args.per_device_eval_batch_size * replicas
    for name, count in counts.items():
        if (rows := getattr(trainer, name)) is not None:
            setattr(trainer, name, rows.select([index % len(rows) for index in range(max(count, len(rows)))]))


def _rewards(reward_model: str | None, folder: Path) -> list[str | Callable[..., list[float]]]:
    if reward_model:
        return [synthetic.write_model(synthetic.read_config(reward_model), folder / "reward")]
    return [lambda completions, **_: [0.0] * len(completions)]


def _teachers(names: str | dict[str, str], folder: Path) -> str:
    if isinstance(names, dict):
        raise UsageError("several teachers cannot be sized. Size the job with the largest as its only one")
    return synthetic.write_model(synthetic.read_config(names), folder / "teacher")


def _shorten_generation(memory: Memory, patches: ExitStack) -> None:
    """Every decode step holds the same buffers, so a round runs one, at the plan's largest width and level."""

    def largest(original: Callable[..., Any], *args: object) -> object:
        plan = original(*args)
        return dataclasses.replace(plan, widths=plan.widths[-1:], levels=plan.levels[-1:])

    def decode(original: Callable[..., object], own: Any, slots: Sized, steps: int, level: int) -> object:
        if not hasattr(own, "has_decoded"):
            memory.name([buffer for alike in own.buffers.values() for buffer in alike], CACHE)
            own.has_decoded = original(own, slots, 1, level)
        own.pages.take_pending()
        return [[0] * steps] * len(slots), None

    def in_phase(original: Callable[..., None], *args: object, **kwargs: object) -> None:
        before, memory.phase = memory.phase, "generation" if memory.phase == "training" else memory.phase
        original(*args, **kwargs)
        memory.phase = before

    wrap(engine, "make_plan", largest, patches)
    wrap(Runner, "decode", decode, patches)
    wrap(engine.Engine, "run", in_phase, patches)


def _generated_elsewhere(
    input_ids: torch.Tensor, generation_config: transformers.PreTrainedConfig, **_: Any
) -> torch.Tensor:
    return torch.nn.functional.pad(input_ids, (0, generation_config.max_new_tokens))
