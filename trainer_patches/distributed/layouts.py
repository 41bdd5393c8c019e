"""Hands the layout of Accelerate's config to `from_pretrained` while a TRL trainer is constructed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.state import AcceleratorState
from accelerate.utils import parse_flag_from_env
from transformers.distributed import DistributedConfig

from neuron_hf import log, settings
from neuron_hf.distributed import context_parallel, data_ranks
from neuron_hf.model import shards, wrappers
from neuron_hf.model.architecture import packs
from neuron_hf.model.structure import of_first_layer
from neuron_hf.patching import overridden
from neuron_hf.trainer_patches import registry
from neuron_hf.trainer_patches.trainer import trl_trainers
from neuron_hf.trainer_patches.trainer.fixed import eligibility

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedModel, Trainer, TrainingArguments

EP_SIZE = "NEURON_HF_EP_SIZE"
# Once Transformers has sharded the model, Accelerate must see plain data parallelism.
_ACCELERATE_OFF = {
    "ACCELERATE_USE_FSDP": "false",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "false",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "false",
    "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "1",
    "PARALLELISM_CONFIG_CP_SIZE": "1",
}


@dataclass
class _Request:
    replicas: int
    shards: int
    cp_size: int
    tp_size: int
    ep_size: int
    gathers_in_bf16: bool
    trains_in_fp32: bool

    def __str__(self) -> str:
        sizes = {"replicas": self.replicas, "FSDP2 shards": self.shards, "tensor-parallel ranks": self.tp_size}
        sizes["context-parallel ranks"] = self.cp_size
        experts = f", with the experts spread over {self.ep_size}" * (self.ep_size > 1)
        return " x ".join(f"{size} {name}" for name, size in sizes.items() if size > 1) + experts


_request: _Request | None = None
_trained_model_is_loaded = False  # it is the first that a trainer loads


@contextmanager
def at_load(given: dict[str, Any]) -> Iterator[None]:
    """`given` holds the arguments of the trainer's constructor."""
    global _request, _trained_model_is_loaded
    args, model = given["args"], given.get("model")
    request, _trained_model_is_loaded = _read_request(given), not isinstance(model, str)
    with ExitStack() as stack:
        if (request is not None or _is_loaded_sharded(model, args)) and not registry.usable("sharded_loading"):
            raise RuntimeError(
                "The adapter `sharded_loading` fits this release only in part, so ranks could drift apart."
            )
        if request is not None:
            log.announce(f"sharding over {request}")
            stack.enter_context(overridden(args, parallelism_config=None))
            _request = request
        if request is not None or _is_loaded_sharded(model, args):
            stack.enter_context(_variables(_ACCELERATE_OFF))
            stack.enter_context(overridden(args, fsdp=None, fsdp_plugin_args=None))
        tp_size = request.tp_size * request.cp_size if request else _loaded_tp_size(model, args)
        _count_groups_once(args, tp_size)
        stack.enter_context(data_ranks.seen_as(tp_size=tp_size))
        try:
            yield
        finally:
            _request = None


def create_model(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    global _trained_model_is_loaded
    request, is_trained, _trained_model_is_loaded = _request, not _trained_model_is_loaded, True
    if {"distributed_config", "tp_plan", "tp_size"} & kwargs.keys():
        request = None
    if request is not None:
        kwargs["device_map"] = None
        kwargs["distributed_config"] = DistributedConfig(
            dp_replicate_size=request.replicas,
            fsdp_size=request.shards * request.cp_size,
            tp_size=request.tp_size,
            fsdp_mixed_precision=request.gathers_in_bf16,
            **{"ep_size": request.ep_size} if request.ep_size > 1 else {},
        )
        if is_trained and request.trains_in_fp32:  # as Accelerate has it under mixed precision
            kwargs["dtype"] = torch.float32
    # Accelerate sends the first rank's weights to the others for the trained model only.
    with _variables({} if is_trained else {"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}):
        model = original(*args, **kwargs)
    if request is not None and request.cp_size > 1:
        # Transformers and TRL then deal out batches, and count tokens, as for tensor parallelism.
        model.neuron_cp_size, model._tp_size = request.cp_size, request.cp_size * request.tp_size
        context_parallel.group_of(model)
    return model


def count_data_ranks(trainer: Trainer, arguments: dict[str, Any]) -> None:
    """Trainer has counted context-parallel ranks twice: as shards, and as ranks that share a batch."""
    if (size := shards.cp_size(wrappers.core(trainer.model))) > 1:
        told = arguments["parallelism_config"]
        arguments["parallelism_config"] = ParallelismConfig(
            tp_size=told.tp_size, dp_shard_size=told.dp_shard_size // size
        )


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    """Only those that are set are changed."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update({name: values[name] for name in before})
    try:
        yield
    finally:
        os.environ.update(before)


def check_path(trainer: Trainer) -> None:
    generates = trl_trainers.kind_of(trainer) in trl_trainers.GENERATING
    if generates and shards.ep_size(wrappers.core(trainer.model)) > 1 and settings.text(EP_SIZE):
        raise ValueError(
            f"Generation cannot use experts that are spread over ranks. Unset {EP_SIZE}, and shard with FSDP2 alone."
        )
    if (
        generates
        and trl_trainers.tp_size(trainer) > 1
        and (reason := eligibility.refusal(trainer) or eligibility.obstacle(trainer))
    ):
        raise ValueError(
            f"Where ranks share a batch, {type(trainer).__name__} needs the fixed path, on which they sample "
            f"alike. It cannot take that path: {reason}. Change that, or shard with FSDP2 alone."
        )


def _read_request(given: dict[str, Any]) -> _Request | None:
    """None leaves the model to the user's own `distributed_config`, or to Accelerate."""
    args, model = given["args"], given.get("model")
    sizes = args.parallelism_config
    if sizes is None and parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        sizes = ParallelismConfig()
    tp_size, cp_size = (sizes.tp_size, sizes.cp_size) if sizes else (1, 1)
    if not (text := settings.text(EP_SIZE, "1")).isdecimal() or not (ep_size := int(text)):
        raise ValueError(f"{EP_SIZE}={text!r} is not understood. Set it to a number of ranks.")
    plugin = None
    if args.fsdp_plugin_args is not None or parse_flag_from_env("ACCELERATE_USE_FSDP"):
        plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args or {})
    is_plain = plugin is None and tp_size * cp_size * ep_size == 1
    if _is_loaded_sharded(model, args) or is_plain or (sizes is not None and sizes.sp_size > 1):
        return None
    if obstacle := _obstacle(given, plugin, tp_size, cp_size, ep_size):
        if tp_size * ep_size > 1:
            raise ValueError(f"{'Tensor' if tp_size > 1 else 'Expert'} parallelism cannot be set up: {obstacle}.")
        if cp_size > 1 and type(args).__name__ != "SFTConfig":  # Accelerate's own can serve only that
            raise ValueError(f"Context parallelism cannot be set up: {obstacle}.")
        if cp_size > 1:
            log.warn_once(f"context parallelism is left to Accelerate, in shapes that all compile: {obstacle}")
        return None
    is_sized = sizes is not None and sizes.total_size > 1
    replicas, sharded = (sizes.dp_replicate_size, sizes.dp_shard_size) if is_sized else (1, args.world_size)
    if replicas * sharded * cp_size * tp_size != args.world_size:
        raise ValueError(
            f"The layout has {replicas} x {sharded} x {cp_size} x {tp_size} ranks (replicas, shards, context-parallel, "
            f"tensor-parallel), and the job has {args.world_size}. Make `parallelism_config` and `num_processes` agree."
        )
    if sharded * cp_size % ep_size:
        raise ValueError(
            f"{EP_SIZE} is {ep_size}, which must divide the {sharded * cp_size} ranks that shard the model."
        )
    is_mixed = args.mixed_precision == "bf16"
    return _Request(
        replicas, sharded, cp_size, tp_size, ep_size, is_mixed, is_mixed and given.get("peft_config") is None
    )


def _obstacle(
    given: dict[str, Any], plugin: FullyShardedDataParallelPlugin | None, tp_size: int, cp_size: int, ep_size: int
) -> str | None:
    model, options = given.get("model"), getattr(given["args"], "model_init_kwargs", None) or {}
    if not isinstance(model, str):
        return "the model is loaded already. Give the trainer its name or folder, or load it with `distributed_config`"
    if plugin is not None and (option := eligibility.unusual_fsdp_option(plugin)):
        return f"FSDP is set up with {option}. Remove that"
    if plugin is not None and (plugin.reshard_after_forward is not True or plugin.mixed_precision_policy):
        return "FSDP has its own precision or resharding policy. Remove that"
    if isinstance(given.get("teacher_model"), Mapping):
        return "ranks would call different teachers. Use one teacher"
    if getattr(AcceleratorState(), "fsdp_plugin", None) if AcceleratorState._shared_state else None:
        return "the script has made an `Accelerator` of its own. Use the trainer's, or `PartialState`"
    if given.get("ref_model") is not None:
        return "the reference model is loaded already. Leave `ref_model` out"
    if not str(getattr(given["args"], "chat_template_path", None) or ".jinja").endswith((".jinja", ".j2")):
        return "`chat_template_path` may add tokens to the embedding. Give a Jinja file"
    if option := _beyond_plain_lora(given.get("peft_config"), ep_size > 1 or cp_size > 1 == tp_size):
        return f"{option} needs the model's whole weights. Use plain LoRA"
    where = {name: options[name] for name in ("revision", "trust_remote_code", "token") if name in options}
    config = transformers.AutoConfig.from_pretrained(model, **where)
    quantizations = (
        given.get("quantization_config"),
        options.get("quantization_config"),
        vars(config).get("quantization_config"),
    )
    if any(dict(each or {}).get("quant_method") == "bitsandbytes" for each in quantizations):
        return "bitsandbytes packs whole matrices. Use data parallelism or FSDP2"
    if (tp_size == 1 and not config.base_model_tp_plan) or ((tp_size == 1 or cp_size > 1) and not packs(config)):
        return f"`{config.model_type}` is left to Accelerate"
    if ep_size > 1 and (tp_size > 1 or not getattr(config, "base_model_ep_plan", None)):
        return "it does not combine with tensor parallelism" if tp_size > 1 else "the model has no experts to spread"
    if cp_size > 1 and (heads := of_first_layer(config).num_attention_heads) % (cp_size * tp_size):
        return f"{cp_size * tp_size} ranks cannot share the model's {heads} attention heads. Use a divisor of {heads}"
    heads = getattr(of_first_layer(config), "num_key_value_heads", None) or tp_size
    if heads % tp_size:
        return f"{tp_size} ranks cannot share the model's {heads} key-value heads. Use a divisor of {heads}"
    return None


def _beyond_plain_lora(config: PeftConfig | None, may_adapt_experts: bool) -> str | None:
    if config is None:
        return None
    if type(config).__name__ != "LoraConfig":
        return type(config).__name__
    options = {
        "`init_lora_weights`": config.init_lora_weights not in (True, False, "gaussian"),
        "`task_type`, which trains a copy of the classifier,": config.task_type in ("SEQ_CLS", "TOKEN_CLS"),
    }
    others: tuple[str, ...] = ("use_dora", "modules_to_save", "trainable_token_indices", "layer_replication")
    others += ("target_parameters",) * (not may_adapt_experts)
    options |= {f"`{name}`": bool(getattr(config, name, None)) for name in others}
    return next((name for name, is_set in options.items() if is_set), None)


def _is_loaded_sharded(model: PreTrainedModel, args: TrainingArguments) -> bool:
    options = getattr(args, "model_init_kwargs", None) or {}
    return "distributed_config" in options or getattr(model, "_mesh_manager", None) is not None


def _loaded_tp_size(model: PreTrainedModel, args: TrainingArguments) -> int:
    layout = (getattr(args, "model_init_kwargs", None) or {}).get("distributed_config")
    if isinstance(model, str) and layout is not None:
        return (DistributedConfig.from_dict(layout) if isinstance(layout, dict) else layout).tp_size
    return shards.tp_size(model)


def _count_groups_once(args: TrainingArguments, tp_size: int) -> None:
    """TRL has sized a round of generation as if every rank had rows of its own."""
    if tp_size == 1 or not hasattr(args, "_generation_batch_was_given"):
        return
    rows = args.per_device_train_batch_size * (args.world_size // tp_size)
    if args._generation_batch_was_given:
        args.steps_per_generation = args.generation_batch_size // rows
    else:
        args.generation_batch_size = rows * args.steps_per_generation
    evaluated = args.per_device_eval_batch_size * (args.world_size // tp_size) if args.eval_strategy != "no" else 0
    in_evaluation = args.num_generations_eval or args.num_generations
    for what, size, group in (
        ("training", args.generation_batch_size, args.num_generations),
        ("evaluation", evaluated, in_evaluation),
    ):
        if size % group:
            raise ValueError(
                f"The ranks of a group share their rows, so a round of generation in {what} has {size}, which "
                f"groups of {group} do not divide. Raise the batch size, or lower `num_generations`."
            )
