"""Inside a script's process: its models get shapes and no weights, and its trainer is read as a recipe's keys."""

import tempfile
from collections.abc import Callable, Mapping, Sized
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from neuron_hf import imports
from neuron_hf.backend.emulator.shapes_only import fake_group, meta_tensors
from neuron_hf.backend.emulator.shapes_only.allocator import Memory
from neuron_hf.errors import UsageError
from neuron_hf.patching import wrap
from neuron_hf.recipes import declared
from neuron_hf.rehearsal.given_data import GivenData
from neuron_hf.rehearsal.jobs.driver import Driver
from neuron_hf.rehearsal.sizing import loading

# Those that bear on memory or time.
_SETTINGS = """
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps max_steps num_train_epochs
    eval_strategy bf16 optim gradient_checkpointing activation_offloading max_length packing packing_strategy
    padding_free loss_type precompute_ref_log_probs beta num_generations num_generations_eval num_iterations
    steps_per_generation max_completion_length use_vllm
"""
_OF_THE_HUB = ("revision", "subfolder", "token", "cache_dir", "local_files_only")
_OF_THE_FILES = ("variant", "use_safetensors")
_OTHERWISE = "Name its model in its place, with its settings: Qwen/Qwen3-8B dataset_name=rows.jsonl max_length=4096"


class _Read(BaseException):
    """Ends the script."""


class Translation(Driver):
    steps = 1

    def __init__(self, options: Mapping[str, int]) -> None:
        super().__init__(options)
        self._given = GivenData(declared.TRAINERS)
        self._found: dict[str, object] = {"refusal": f"The script calls no `Trainer.train`. {_OTHERWISE}"}
        meta_tensors.install(Memory(str))
        if (ranks := options["ranks"]) > 1:  # TRL checks a batch against them
            fake_group.join(ranks, 1)
        imports.when_imported("transformers.modeling_utils", self._without_weights)

    def _without_weights(self, module: ModuleType) -> None:
        loading.skip(module.PreTrainedModel)
        wrap(module.PreTrainedModel, "from_pretrained", _from_config, ExitStack())

    def before_training(self, trainer: Any) -> None:
        rows = len(trainer.train_dataset) if isinstance(trainer.train_dataset, Sized) else None
        survey = self._given.survey(trainer)
        rows = survey["rows"] if survey else rows  # the trainer may have packed or dropped some
        self._found = {"keys": _keys(trainer), "configs": _configs(trainer), "rows": rows, "survey": survey}
        self._found["hardware"] = _split(trainer.args)
        raise _Read

    def result(self, error: BaseException | None) -> object:
        if isinstance(error, UsageError):
            return {"refusal": str(error)}
        return self._found if error is None or isinstance(error, _Read) else {}


def _from_config(original: Callable[..., Any], cls: Any, /, *args: object, **kwargs: Any) -> Any:
    from neuron_hf.rehearsal.sizing import synthetic

    name, *rest = args or [kwargs.pop("pretrained_model_name_or_path")]
    where = {key: kwargs.pop(key) for key in _OF_THE_HUB if key in kwargs}
    config = kwargs.get("config") or cls.config_class.from_pretrained(name, **where)
    options = {key: value for key, value in kwargs.items() if key not in _OF_THE_FILES}
    model = original(cls, synthetic.write_model(config, Path(tempfile.mkdtemp())), *rest, **options)
    model.name_or_path = model.config.name_or_path = str(name)  # TRL finds the tokenizer and the reference by it
    return model


def _keys(trainer: Any) -> dict[str, object]:
    from neuron_hf.model import wrappers
    from neuron_hf.shapes import lengths
    from neuron_hf.trainer_patches.trainer.trl_trainers import kind_of

    kind, model, given = kind_of(trainer), wrappers.core(trainer.model), trainer.args.to_dict()
    is_causal = hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
    if not (kind or (is_causal and not any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__))):
        raise UsageError(f"No recipe does what this {type(trainer).__name__} does, so it cannot be sized. {_OTHERWISE}")
    keys = {
        name: given[name] for name in _SETTINGS.split() if name in given and name in declared.arguments(kind or "sft")
    }
    if keys.get("steps_per_generation") == keys["gradient_accumulation_steps"]:
        del keys["steps_per_generation"]  # so that it follows an override
    if kind is None:
        found = lengths.of_rows(trainer.train_dataset, None, lengths.tokenizing(trainer.processing_class))
        keys["max_length"] = int(found.max()) if len(found) else None
    keys["gradient_checkpointing"] |= any(vars(part).get("gradient_checkpointing") is True for part in model.modules())
    dtype = str(model.get_input_embeddings().weight.dtype).removeprefix("torch.")
    return keys | {"trainer": kind or "sft", "dtype": dtype} | _adapter(trainer.model) | _four_bits(model)


def _split(args: Any) -> dict[str, object]:
    """What the script's own arguments say of its layout."""
    if sizes := args.parallelism_config:
        return {axis: getattr(sizes, f"{axis}_size") for axis in ("dp_shard", "tp", "cp")}
    return {"dp_shard": "all"} if args.fsdp else {}


def _adapter(model: Any) -> dict[str, object]:
    if not hasattr(model, "peft_config"):
        return {}
    config = next(iter(model.peft_config.values()))
    if config.peft_type != "LORA":
        raise UsageError(
            f"Of PEFT's methods only LoRA can be sized, and this is {config.peft_type.value}. {_OTHERWISE}"
        )
    layers = [name for name, part in model.named_modules() if "lora_A" in part._modules]
    wraps_weights = [name for name in layers if hasattr(model.get_submodule(name), "parameter_name")]
    keys = {"use_peft": True, "lora_r": config.r, "lora_dropout": config.lora_dropout, "use_dora": config.use_dora}
    keys["lora_target_modules"] = sorted(
        name.removeprefix("base_model.model.") for name in {*layers} - {*wraps_weights}
    )
    return keys | {"lora_target_parameters": config.target_parameters, "lora_modules_to_save": config.modules_to_save}


def _four_bits(model: Any) -> dict[str, object]:
    config = getattr(model.config, "quantization_config", None)
    if not getattr(config, "load_in_4bit", False):
        return {}
    return {"load_in_4bit": True, "use_bnb_nested_quant": getattr(config, "bnb_4bit_use_double_quant", False)}


def _configs(trainer: Any) -> dict[str, str]:
    """By the key that names each model."""
    from neuron_hf.model import wrappers
    from neuron_hf.trainer_patches.trainer import trl_trainers

    models = {"model_name_or_path": [trainer.model], "reward_model_name_or_path": trl_trainers.reward_models(trainer)}
    models["teacher_model_name_or_path"] = trl_trainers.teachers(trainer)
    if several := [key.partition("_")[0] for key, each in models.items() if len(each) > 1]:
        raise UsageError(f"Several {several[0]} models cannot be sized. Size the job with only the largest")
    return {key: wrappers.core(each[0]).config.to_json_string(use_diff=False) for key, each in models.items() if each}
