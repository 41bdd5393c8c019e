"""Train a resolved recipe with TRL's own parser and trainer."""

import importlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import peft
import trl
import trl.rewards
from transformers import trainer_utils

from neuron_hf import log
from neuron_hf.errors import UsageError
from neuron_hf.recipes import data, declared, export
from neuron_hf.recipes.catalog import Recipe
from neuron_hf.recipes.spelling import unknown
from neuron_hf.trainer_patches.checkpoints import same_job


class Parsed(NamedTuple):
    script: Any
    training: Any
    model: Any


def run(recipe: Recipe) -> None:
    parsed = parse(recipe)
    _compare_launch(recipe, parsed.training.world_size)
    splits = data.load(recipe)
    trainer = build_trainer(recipe, parsed, splits["train"], splits.get("test"))
    same_job.note_source(trainer, splits["train"])
    if parsed.training.resume_from_checkpoint is True:
        same_job.spare_model(trainer)
    trainer.train(resume_from_checkpoint=_checkpoint(parsed.training))
    trainer.save_model()  # which also pushes, under `push_to_hub`
    trainer.save_state()
    same_job.sign_model(trainer)
    trainer.end()


def parse(recipe: Recipe) -> Parsed:
    """What `trl <trainer> --config` makes of the printed recipe. This starts the process group."""
    parser = importlib.import_module(f"trl.scripts.{recipe.trainer}").make_parser()
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        file.write(export.as_yaml(recipe.arguments))
        file.flush()
        try:
            script, training, model, _ = parser.parse_args_and_config(["--config", file.name])
        except (ValueError, TypeError) as error:
            raise UsageError(f"{recipe.name}: {error}") from error
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    loading["trust_remote_code"] = training.trust_remote_code
    training.model_init_kwargs = loading | (training.model_init_kwargs or {})
    if recipe.trainer in declared.REWARDED and not (script.reward_funcs or script.reward_model_name_or_path):
        raise UsageError(f"{recipe.name} names no reward: set `reward_funcs` or `reward_model_name_or_path`")
    if recipe.trainer == "distillation":
        _settle_teachers(recipe, training, loading)
    return Parsed(script, training, model)


def _settle_teachers(recipe: Recipe, training: Any, loading: dict[str, Any]) -> None:
    teachers, given = training.teacher_model_name_or_path, training.teacher_model_init_kwargs or {}
    if not teachers:
        raise UsageError(f"{recipe.name} names no teacher: set `teacher_model_name_or_path`")
    loading = loading | {"revision": training.teacher_model_revision}
    is_many = isinstance(teachers, dict)
    training.teacher_model_init_kwargs = (
        {name: loading | given.get(name, {}) for name in teachers | given} if is_many else loading | given
    )


def build_trainer(recipe: Recipe, parsed: Parsed, train: Any, test: Any = None, **extra: Any) -> Any:
    """`extra` goes to the trainer, and may replace the `model`."""
    options = {"model": parsed.model.model_name_or_path, "args": parsed.training}
    options |= {"train_dataset": train, "eval_dataset": test, "peft_config": trl.get_peft_config(parsed.model)}
    options["quantization_config"] = trl.get_quantization_config(parsed.model)
    if recipe.trainer == "distillation":
        options["teacher_model"] = parsed.training.teacher_model_name_or_path
    if recipe.trainer in declared.REWARDED and "reward_funcs" not in extra:
        reward_model = parsed.script.reward_model_name_or_path
        functions = [reward_function(name) for name in parsed.script.reward_funcs or []]
        options["reward_funcs"] = [reward_model, *functions] if reward_model else functions
    if recipe.hardware.ep > 1:  # Accelerate's config has no place for it
        os.environ["NEURON_HF_EP_SIZE"] = str(recipe.hardware.ep)
    try:
        return getattr(trl, declared.TRAINERS[recipe.trainer])(**options | extra)
    except peft.NoMatchingPeftModuleError as error:
        raise UsageError(f"{recipe.name}: lora_target_modules: {error}") from None


def reward_function(name: str) -> Any:
    """The names that `trl grpo` takes: one of TRL's own, or an import path from the working folder."""
    module, _, function = name.rpartition(".")
    if name == "get_soft_overlong_punishment":
        return trl.rewards.get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
    sys.path.insert(0, os.getcwd())
    try:
        home = importlib.import_module(module or "trl.rewards")
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import the reward function {name!r} from {os.getcwd()}: {error}") from error
    if not callable(found := getattr(home, function, None)):
        raise unknown("reward_funcs", "function", function, [word for word in dir(home) if not word.startswith("_")])
    return found


def _checkpoint(training: Any) -> str | None:
    """`true` resumes if there is a checkpoint, so that one command both starts a job and restarts it."""
    if training.resume_from_checkpoint is not True:
        return training.resume_from_checkpoint
    last = trainer_utils.get_last_checkpoint(training.output_dir) if Path(training.output_dir).is_dir() else None
    log.announce(f"resuming from {last}" if last else f"no checkpoint in {training.output_dir}: starting at step 0")
    return last


def _compare_launch(recipe: Recipe, ranks: int) -> None:
    sharded = os.environ.get("ACCELERATE_USE_FSDP") == "true" or bool(recipe.arguments.get("fsdp"))
    tp, cp = (int(os.environ.get(f"PARALLELISM_CONFIG_{axis}_SIZE", "1")) for axis in ("TP", "CP"))
    own = recipe.hardware
    if (ranks, sharded, tp, cp) != (own.cores, own.sharded, own.tp, own.cp):
        log.announce(
            f"warning: {recipe.name} is laid out for {recipe.hardware}, but this launch has {ranks} rank(s), "
            f"{f'sharded with TP {tp} and CP {cp}' if sharded else 'not sharded'}. The launch wins, so the global "
            "batch or the memory differs. `neuron-hf recipes NAME --accelerate` prints the config that matches."
        )
