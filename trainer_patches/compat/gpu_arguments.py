"""Meet each GPU-only training argument with an announced equivalent, or with an error that says what to use.

Why: upstream fails on them late or obscurely, and in fp16 the device has no flash attention.
Remove when: each row of docs/from_gpus.md that names an argument works on the device.
"""

import copy
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from neuron_hf import log
from neuron_hf.backend import DEVICE
from neuron_hf.patching import mentions, wrap
from neuron_hf.trainer_patches import registry
from neuron_hf.training.adamw import AdamWFp32Moments

if TYPE_CHECKING:
    from transformers import TrainingArguments
    from transformers.trainer_callback import CallbackHandler

_GPU_ADAMW = {"adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"}
_GPU_OPTIMIZER_MARKS = ("4bit", "8bit", "32bit", "bnb", "paged", "ademamix")
_ASYNC_CONFIGS = {"AsyncGRPOConfig": "GRPO", "AsyncDistillationConfig": "Distillation"}
_ADAPTED_ASYNC_CONFIG = "trl.trainer.async_grpo_config"  # older releases have another trainer of that name


def needed(module: ModuleType) -> bool:
    return not mentions(module.TrainingArguments._validate_args, DEVICE)


def apply(module: ModuleType, undo: ExitStack) -> None:
    if module.__name__ == "transformers.trainer":
        wrap(module.Trainer, "get_optimizer_cls_and_kwargs", _choose_optimizer, undo)
        wrap(module.CallbackHandler, "on_train_begin", _refuse_fp16_weights, undo)
    else:
        wrap(module.TrainingArguments, "__post_init__", _post_init, undo)


def _choose_optimizer(
    original: Callable[..., tuple[type, dict[str, object]]],
    args: "TrainingArguments",
    *others: object,
    **kwargs: object,
) -> tuple[type, dict[str, object]]:
    if _optimizer(args) not in _GPU_ADAMW or args.device.type != DEVICE:
        return original(args, *others, **kwargs)
    log.announce_once(
        f"optim={_optimizer(args)!r}: using fused AdamW with fp32 moments, neither quantized nor paged "
        "(it needs GPU kernels)"
    )
    fused = copy.copy(args)
    fused.optim = "adamw_torch_fused"
    return AdamWFp32Moments, original(fused, *others, **kwargs)[1]


def _refuse_fp16_weights(
    original: Callable[..., object],
    handler: "CallbackHandler",
    args: "TrainingArguments",
    *others: object,
    **kwargs: object,
) -> object:
    """On a GPU the loss scaler refuses them. This is after FSDP has had its turn to widen them."""
    if getattr(args, "_fp16_was_given", False):
        trained = (weight for group in handler.optimizer.param_groups for weight in group["params"])
        if any(weight.requires_grad and weight.dtype == torch.float16 for weight in trained):
            raise ValueError(
                "fp16=True cannot train weights that are themselves fp16, here or on a GPU: their gradients and the "
                'optimizer\'s state underflow. Load the model with dtype="float32" or dtype="bfloat16".'
            )
    return original(handler, args, *others, **kwargs)


def _post_init(original: Callable[..., None], args: "TrainingArguments") -> None:
    if args.use_cpu or _accelerate_flag("ACCELERATE_USE_CPU"):
        return original(args)
    _refuse(args)
    _substitute(args)
    logger = logging.getLogger("transformers.training_args")
    with ExitStack() as quiet:
        logger.addFilter(_is_not_gpu_advice)
        quiet.callback(logger.removeFilter, _is_not_gpu_advice)
        return original(args)


def _refuse(args: "TrainingArguments") -> None:
    if args.deepspeed or _accelerate_flag("ACCELERATE_USE_DEEPSPEED"):
        setting = "`deepspeed`" if args.deepspeed else "ACCELERATE_USE_DEEPSPEED, set by the Accelerate config,"
        raise ValueError(f"{setting} does not run on {DEVICE}. Remove it, and shard the model with `fsdp=True`.")
    _refuse_async(type(args).__mro__)
    optimizer = _optimizer(args)
    if optimizer not in _GPU_ADAMW and any(mark in optimizer for mark in _GPU_OPTIMIZER_MARKS):
        raise ValueError(
            f"optim={optimizer!r} needs the GPU kernels of bitsandbytes or TorchAO. "
            'Use optim="adamw_torch_fused", or "adafactor" to save memory.'
        )
    if _colocates_vllm(args):
        for name in ("generation_kwargs", "vllm_structured_outputs_regex"):
            if getattr(args, name, None):  # `generate` would ignore what only vLLM understands
                raise ValueError(
                    f'vllm_mode="colocate" does not run on {DEVICE}, and `{name}` is written for vLLM. '
                    "Set use_vllm=False, and give `generation_kwargs` as for Transformers' GenerationConfig."
                )


def _refuse_async(lineage: tuple[type, ...]) -> None:
    if any(cls.__module__ == _ADAPTED_ASYNC_CONFIG for cls in lineage) and registry.usable("async_grpo"):
        return
    for cls in lineage:
        if plain := _ASYNC_CONFIGS.get(cls.__name__):
            unless = " without TRL 1.20 and the adapter `async_grpo`" if plain == "GRPO" else ""
            raise ValueError(
                f"Async{plain}Trainer does not run on {DEVICE}{unless}. Use {plain}Trainer with {plain}Config."
            )


def _substitute(args: "TrainingArguments") -> None:
    launched_in_fp16 = os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"
    if not args.bf16 and (args.fp16 or launched_in_fp16):
        _change(args, "fp16", "flash attention has no fp16", fp16=False, bf16=True)
        args._fp16_was_given = True
    if args.fp16_full_eval and not args.bf16_full_eval:
        _change(args, "fp16_full_eval", "flash attention has no fp16", fp16_full_eval=False, bf16_full_eval=True)
    if args.tf32:
        _change(args, "tf32", "it is a GPU format; fp32 products keep their full precision", tf32=False)
    if args.use_liger_kernel:
        _change(args, "use_liger_kernel", "Liger needs Triton; the maths is the same", use_liger_kernel=False)
    if _optimizer(args) == "adamw_apex_fused":  # newer Transformers has dropped the name
        _change(args, "optim='adamw_apex_fused'", "Apex needs a GPU; the maths is the same", optim="paged_adamw_32bit")
    if args.torch_compile_backend in ("inductor", "cudagraphs"):
        setting = f"torch_compile_backend={args.torch_compile_backend!r}"
        _change(args, setting, "it has no code for the device", torch_compile_backend=DEVICE)
    if args.ddp_backend == "nccl":
        _change(args, "ddp_backend='nccl'", "the device has its own collectives", ddp_backend=None)
    if _colocates_vllm(args):
        _change(args, "colocated vLLM", "it needs a GPU; the model in training generates instead", use_vllm=False)


def _change(args: "TrainingArguments", setting: str, reason: str, **values: object) -> None:
    vars(args).update(values)
    replacement = ", ".join(f"{name}={value!r}" for name, value in values.items())
    log.announce_once(f"{setting}: using {replacement} ({reason})")


def _optimizer(args: "TrainingArguments") -> str:
    return getattr(args.optim, "value", args.optim)


def _colocates_vllm(args: "TrainingArguments") -> bool:
    return getattr(args, "use_vllm", False) and getattr(args, "vllm_mode", None) == "colocate"


def _accelerate_flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes", "on", "y", "t")


def _is_not_gpu_advice(record: logging.LogRecord) -> bool:
    """With `torch_compile=True`, Transformers warns of any device that is not a recent GPU."""
    return "Ampere" not in record.getMessage()
