"""Every private name of another package that neuron-hf uses, where it lives, and what depends on it.

A test fails on a name that the source uses and this table lacks, and on one that is listed and not used.
"""

from typing import NamedTuple

RUN = "every run"  # without the name a run could be wrong, so it stops
COMMANDS = "a command"  # the use fails by itself, with the name in its error, so only `doctor` and the tests look

ASYNC_GRPO = "trl.trainer.async_grpo_trainer"
RECENT_MODULES = (ASYNC_GRPO,)  # where one is absent, so is the feature, and nothing is amiss


class Name(NamedTuple):
    name: str
    module: str
    owner: str | None  # the dotted path of what has it as an attribute; None if the module's code only sets or reads it
    needed_by: str  # an adapter, RUN or COMMANDS
    releases: str  # those that have it, as a version specifier

    def __str__(self) -> str:
        return ".".join(filter(None, (self.module, self.owner, self.name)))


def _has(place: str, names: str, needed_by: str, releases: str = "") -> list[Name]:
    module, _, owner = place.partition(":")
    return [Name(name, module, owner, needed_by, releases) for name in names.split()]


def _uses(module: str, names: str, needed_by: str, releases: str = "") -> list[Name]:
    return [Name(name, module, None, needed_by, releases) for name in names.split()]


def _trl(kind: str) -> str:
    return f"trl.trainer.{kind.lower()}_trainer:{kind}Trainer"


_TRAINER = "transformers.trainer:Trainer"
_MODEL = "transformers.modeling_utils:PreTrainedModel"
_MODULE = "torch.nn.modules.module"
_DECOMPOSITIONS = "torch_neuronx.neuron_dynamo_backend.decompositions"
_GENERATION = "transformers.generation.utils:GenerationMixin"
_FP8 = "transformers.quantizers.quantizer_finegrained_fp8:FineGrainedFP8HfQuantizer"
_GENERATING = ("GRPO", "RLOO", "Distillation")

# The inspection, the copies of a model, the warm-up, and compiled regions.
_CORE = [
    *_uses(_MODULE, "_modules _parameters _buffers _non_persistent_buffers_set", RUN),
    *_uses(_MODULE, "_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks", RUN),
    *_uses(_MODULE, "_forward_hooks_with_kwargs _forward_pre_hooks_with_kwargs _forward_hooks_always_called", RUN),
    *_has(_MODULE, "_global_forward_hooks _global_forward_pre_hooks", RUN),
    *_has(_MODULE, "_global_backward_hooks _global_backward_pre_hooks", RUN),
    *_has("torch:_C", "_len_torch_function_stack _push_on_torch_function_stack _pop_torch_function_stack", RUN),
    *_has("torch.overrides", "_get_current_function_mode_stack", RUN),
    *_has(f"{_MODULE}:Module", "_call_impl _compiled_call_impl", RUN),
    *_has("torch:Tensor", "_backward_hooks _post_accumulate_grad_hooks _base _version", RUN),
    *_has("torch", "_C _dynamo _functorch _foreach_copy_", RUN),
    *_has("torch", "_foreach_add_ _foreach_mul_ _foreach_norm _foreach_zero_", RUN),
    *_has("torch:_C", "_dispatch_has_kernel_for_dispatch_key", RUN),
    *_has("torch:ops.aten", "_scaled_dot_product_fused_attention_overrideable", RUN),
    *_has("torch:ops.aten", "_scaled_dot_product_fused_attention_overrideable_backward", RUN),
    *_has("torch.utils", "_pytree", RUN),
    *_has("torch._dynamo.config", "_make_closure_patcher", RUN),
    *_uses("torch._dynamo.eval_frame", "_orig_mod _torchdynamo_disable", RUN),
    *_uses("torch.distributed.fsdp._fully_shard._fully_shard", "_get_fsdp_state", RUN),
    *_uses("torch.distributed.fsdp._fully_shard._fully_shard", "_is_fsdp_managed_module _fsdp_use_orig_params", RUN),
    *_uses("torch.distributed._functional_collectives", "_c10d_functional", RUN),
    *_has("torch.distributed.tensor", "_utils", RUN),
    *_has("transformers.configuration_utils:PreTrainedConfig", "_attn_implementation _experts_implementation", RUN),
    *_uses("transformers.configuration_utils", "_attn_implementation_internal _experts_implementation_internal", RUN),
    *_uses("transformers.modeling_utils", "_loss_function", RUN),
    *_uses("transformers.modeling_layers", "_gradient_checkpointing_func", RUN),
    *_uses("transformers.distributed.mixin", "_tp_size _mesh_manager", RUN),
    *_uses("transformers.integrations.moe", "_apply_gate", RUN),
    *_has("accelerate.state:PartialState", "_shared_state", RUN),
    *_has("accelerate.state:AcceleratorState", "_shared_state", RUN),
    *_uses("accelerate.accelerator", "_original_forward", RUN),
    *_has("peft.tuners.tuners_utils:BaseTunerLayer", "_disable_adapters _active_adapter", RUN),
    *_has("peft.tuners.lora.model", "_adapter_names_pre_forward_hook", COMMANDS),
    *_has(_MODEL, "_init_weights", COMMANDS),
    *_has("peft.tuners.frod.layer:Linear", "_get_frod_tensors _sparse_activation_mm", COMMANDS),
    *_uses("datasets.arrow_dataset", "_indices", RUN),
]

_PATHS = [
    *_has(_TRAINER, "_get_dataloader _get_num_items_in_batch _maybe_log_save_evaluate", "fixed_path"),
    *_has(_TRAINER, "_get_train_sampler _get_eval_sampler _save _save_checkpoint", "fixed_path"),
    *_uses("transformers.trainer", "_tr_loss _train_batch_size", "fixed_path"),
    *_has(_trl("SFT"), "_prepare_dataset", "fixed_path"),
    *(x for kind in ("DPO", "KTO") for x in _has(_trl(kind), "_precompute_ref_logps", "fixed_path")),
    *(x for kind in _GENERATING for x in _has(_trl(kind), "_tokenize_prompts", "fixed_path")),
    *(
        x
        for kind in ("sft", "dpo", "kto", "reward")
        for x in _uses(f"trl.trainer.{kind}_trainer", "_tp_size", "sharded_loading")
    ),
    *_has(_trl("GRPO"), "_tool_call_loop", "fixed_path"),
    *_has(_trl("Distillation"), "_get_last_hidden_state", "fixed_path"),
    *_has("trl.trainer.distillation_trainer", "_chunked_divergence_loss", "fused_head"),
    *_has("torch:_C", "_DisableTorchDispatch _autograd", "row_layout"),
    *_has(
        "torch:_C._autograd",
        " ".join(f"_{x}_saved_tensors_default_hooks" for x in ("top", "pop", "push")),
        "row_layout",
    ),
    *_has("torch:Tensor", "_make_subclass", "row_layout"),
    *_has("torch.nn.parallel.distributed:DistributedDataParallel", "_get_active_ddp_module", "row_layout"),
    *_has("transformers.utils.output_capturing", "_active_collector", "row_layout"),
    *_uses("torch.autograd.function", "_forward_cls", "row_layout"),
    *_uses("torch.autograd.graph", "_input_metadata", "row_layout"),
    *_uses("accelerate.accelerator", "_models _dataloaders", "accelerate_loop"),
    *_uses("trl.trainer.sft_trainer", "_total_train_tokens", "run_summary"),
    *_has("torch.utils", "_device", "cuda_calls"),
    *_has("torch.utils._device", "_device_constructors", "cuda_calls"),
    *_has("torch.jit", "_builtins", "cuda_calls"),
    *_has("torch.jit._builtins", "_register_builtin", "cuda_calls"),
    *_has("torch.library:Library", "_destroy", "cuda_calls"),
    *_has("torch.utils.checkpoint", "_checkpoint_without_reentrant_generator_impl", "checkpoint_replay", ">=2.14"),
]

_ADAPTERS = [
    *_has(_GENERATION, "_prepare_generation_config _prepare_special_tokens _prepare_generated_length", "generation"),
    *_has(_GENERATION, "_prepare_attention_mask_for_generation _validate_generated_length", "generation"),
    *_has(_GENERATION, "_get_stopping_criteria _get_logits_processor", "generation"),
    *_has("transformers.generation.utils:GenerationConfig", "_get_default_generation_params", "generation"),
    *_uses("transformers.generation.utils", "_pad_token_tensor", "generation"),
    *(x for kind in _GENERATING for x in _has(_trl(kind), "_generate_single_turn", "generation")),
    *_has(_MODEL, "_default_compile_config", "static_compile"),
    *_has("trl.trainer.sft_trainer", "_chunked_cross_entropy_loss", "static_compile", "<1.15"),
    *_has("torch.utils.checkpoint", "_checkpoint_without_reentrant_generator", "checkpoint_replay"),
    *_has("trl.trainer.utils", "_ChunkedLogProbFunction", "fused_head"),
    *_has("trl.trainer.utils", "_use_triton", "fused_head", ">=1.20"),
    *_has(_TRAINER, "_save_rng_state _load_rng_state", "checkpoint_rng"),
    *_has(_TRAINER, "_save _save_optimizer_and_scheduler _push_from_checkpoint", "portable_checkpoints"),
    *_has("transformers.trainer:TrainingArguments", "_setup_devices", "portable_checkpoints"),
    *_has(_TRAINER, "_save _save_optimizer_and_scheduler _load_optimizer_and_scheduler", "sharded_checkpoints"),
    *_has(_TRAINER, "_load_from_checkpoint _load_best_model", "sharded_checkpoints"),
    *_has(_TRAINER, "_save _save_checkpoint _run_epoch _finalize_training _get_dataloader", "durable_checkpoints"),
    *_has(_TRAINER, "_get_output_dir _push_from_checkpoint", "durable_checkpoints"),
    *_uses("transformers.trainer", "_trial", "durable_checkpoints"),
    *_has("transformers.trainer_jit_checkpoint:CheckpointManager", "_sigterm_handler", "durable_checkpoints"),
    *_has("accelerate.commands.launch", "_terminate_process_tree", "durable_checkpoints", ">=1.16"),
    *_uses("transformers.core_model_loading", "_weight_conversions", "host_saving"),
    *_has("transformers.training_args:TrainingArguments", "_validate_args", "gpu_arguments"),
    *_has("torch", "_foreach_div_", "loss_scaling"),
    *_has(_MODEL, "_check_and_adjust_attn_implementation", "gpu_kernels"),
    *_has("peft.tuners.tuners_utils:BaseTuner", "_inject_parameters _check_merge_allowed", "stored_size"),
    *_has(
        "transformers.quantizers.base:HfQuantizer", "_process_model_before_weight_loading _dequantize", "stored_size"
    ),
    *_uses("transformers.modeling_utils", "_keep_in_fp32_modules _is_hf_initialized", "stored_size"),
    *_has(_FP8, "_normalize_modules_to_not_convert", "stored_size", ">=5.27"),
    *_has("transformers.integrations.finegrained_fp8:Fp8Dequantize", "_dequantize_one", COMMANDS, ">=5.27"),
    *_has("torch.cuda", "_lazy_init", "cuda_calls"),
    *_has("accelerate.utils.operations", "_gpu_gather _neuron_gather_object", "host_collectives"),
    *_has("accelerate.utils.operations", "_neuron_broadcast_object_list", "host_collectives"),
    *_has(_TRAINER, "_sync_replicated_trainable_parameters _build_accelerator_args", "sharded_loading"),
    *_has("trl.generation.vllm_generation:VLLMGeneration", "_init_vllm _iter_named_params", "vllm_server"),
    *_has("trl.generation.vllm_client:VLLMClient", "_get _post", "vllm_server"),
    *_has(f"{ASYNC_GRPO}:AsyncGRPOTrainer", "_init_lora_sync _sync_weight_merged _streaming_iter", "async_grpo"),
    *_has(ASYNC_GRPO, "_scrub_child_env", "async_grpo"),
    *_uses(ASYNC_GRPO, "_loop_kwargs", "async_grpo"),
]

# What launches, rehearses, precompiles and verifies.
_COMMANDS = [
    *_has("torch.distributed.elastic.agent.server.api:SimpleElasticAgent", "_exit_barrier _shutdown", COMMANDS),
    *_uses("torch.distributed.elastic.agent.server.api", "_store _worker_group", COMMANDS),
    *_has("torch.distributed", "_functional_collectives", COMMANDS),
    *_has("torch:_C", "_current_graph_task_id", COMMANDS),
    *_has("torch:UntypedStorage", "_cdata", COMMANDS),
    *_has("torch.distributed.tensor:DTensor", "_local_tensor", COMMANDS),
    *_uses("torch._functorch._aot_autograd.utils", "_boxed_call", COMMANDS),
    *_has(_MODEL, "_initialize_missing_keys _move_missing_keys_from_meta_to_device", COMMANDS),
    *_has("accelerate.commands.launch", "_validate_launch_command", COMMANDS),
    *_has("accelerate.state:AcceleratorState", "_reset_state", COMMANDS),
    *_has(_DECOMPOSITIONS, "_can_use_nki_flash_attention _can_use_nki_flash_attention_backward", COMMANDS),
    *_has(_DECOMPOSITIONS, "_compute_attention_nki _compute_attention_backward_nki", COMMANDS),
]

_EMULATOR = [
    *_has("torch", "_guards _ops _subclasses _register_device_module", COMMANDS),
    *_has("torch:_C", "_DisableAutocast _accelerator_getDeviceStats _construct_storage_from_data_pointer", COMMANDS),
    *_has("torch:_C", "_dispatch_get_all_op_names _dispatch_get_registrations_for_dispatch_key _get_schema", COMMANDS),
    *_has("torch:_C", "_distributed_c10d", COMMANDS),
    *_has("torch:_C._distributed_c10d", "_create_work_from_future", COMMANDS),
    *_has("torch:_C._distributed_c10d.ProcessGroup", "_get_backend _register_backend", COMMANDS),
    *_has("torch:_C._distributed_c10d.FakeProcessGroup", "_create_internal", COMMANDS),
    *_has("torch:_C._dynamo.eval_frame", "_FrameAction _FrameExecStrategy", COMMANDS),
    *_has("torch:ops.aten.add.Tensor", "_op_dk _opname _overloadname _schema", COMMANDS),
    *_has("torch:ops.aten", "_copy_from _fused_adam _fused_adamw _grouped_mm _index_put_impl _to_copy", COMMANDS),
    *_has("torch:ops.aten", "_local_scalar_dense _safe_softmax _unsafe_view", COMMANDS),
    *_has("torch:ops.aten", "_scaled_dot_product_flash_attention_for_cpu", COMMANDS),
    *_has("torch:ops.aten", "_scaled_dot_product_flash_attention_for_cpu_backward", COMMANDS),
    *_has("torch:ops.c10d", "_allgather_base_ _reduce_scatter_base_", COMMANDS),
    *_has("torch:ops.mkldnn", "_is_mkldnn_bf16_supported", COMMANDS),
    *_has("torch.distributed", "_verify_params_across_processes", COMMANDS),
    *_has("torch.distributed.distributed_c10d", "_new_process_group_helper _resolve_process_group", COMMANDS),
    *_uses("torch.distributed._functional_collectives", "_c10d_functional_autograd _dtensor", COMMANDS),
    *_has("torch.fx.experimental", "_config", COMMANDS),
    *_has("torch.fx.graph", "_BoxedCodeGen", COMMANDS),
    *_uses("torch.random", "_is_in_bad_fork", COMMANDS),
    *_has("torch.utils", "_python_dispatch", COMMANDS),
    *_has("torch.utils._python_dispatch", "_disable_current_modes", COMMANDS),
]

NAMES = [*_CORE, *_PATHS, *_ADAPTERS, *_COMMANDS, *_EMULATOR]
