"""Have each rank of a TRL trainer read only its own shards of a named model, whichever parallelism it uses.

Why: Accelerate loads the whole model on the host first, leaves a teacher whole and a reference model as one unit, and
has no tensor parallelism of its own. Transformers' `DistributedConfig` does all this at load, so it gets the layout.
Remove when: TRL hands Accelerate's layout to `from_pretrained` itself.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from neuron_hf.backend import DEVICE
from neuron_hf.patching import overridden, own_class, wrap
from neuron_hf.trainer_patches.run_device import load_weights_in_one_thread

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from transformers import PreTrainedModel, Trainer, TrainingArguments

_STAYS_GATHERED = "keep_full_weight"


def needed(module: ModuleType) -> bool:
    from transformers.distributed import DistributedConfig

    return hasattr(DistributedConfig, "dp_replicate_size")  # older releases cannot take the layout


def apply(module: ModuleType, undo: ExitStack) -> None:
    if module.__name__ == "transformers.trainer":
        wrap(module.Trainer, "_sync_replicated_trainable_parameters", _leave_unsharded_weights, undo)
        wrap(module.Trainer, "_build_accelerator_args", _accelerator_arguments, undo)
        wrap(module.Trainer, "training_step", _training_step, undo)
    elif module.__name__ == "transformers.modeling_utils":
        from transformers.distributed import fsdp, mixin

        wrap(fsdp, "fully_shard", _shard_experts_evenly, undo)
        wrap(mixin, "apply_fully_sharded_data_parallelism", _shard_tied_weight_once, undo)
        wrap(mixin, "initialize_distributed_mesh", _start_device, undo)
    elif module.__name__.endswith("_config"):
        wrap(own_class(module, "Config"), "__post_init__", _note_generation_batch, undo)
    else:
        wrap(module, "create_model_from_path", _create_model, undo)
        wrap(own_class(module, "Trainer"), "__init__", _construct, undo)
        if hasattr(module, "hash_module"):
            wrap(module, "hash_module", _hash_shards, undo)


def _construct(original: Callable[..., None], trainer: "Trainer", *args: object, **kwargs: object) -> None:
    given = inspect.signature(original).bind_partial(trainer, *args, **kwargs).arguments
    config = given.get("args")
    if config is None or config.device.type != DEVICE or config.world_size == 1:
        return original(trainer, *args, **kwargs)
    from neuron_hf.trainer_patches.distributed import layouts

    with layouts.at_load(given):
        original(trainer, *args, **kwargs)
    layouts.check_path(trainer)


def _create_model(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    from neuron_hf.trainer_patches.distributed import layouts

    return layouts.create_model(original, *args, **kwargs)


def _accelerator_arguments(original: Callable[..., Any], trainer: "Trainer", **options: object) -> object:
    arguments = original(trainer, **options)
    if arguments.get("parallelism_config") is not None:
        from neuron_hf.trainer_patches.distributed import layouts

        layouts.count_data_ranks(trainer, arguments)
    return arguments


def _start_device(original: Callable[..., tuple[object, object]], *args: object, **kwargs: object) -> object:
    """Until the device has started, DTensor takes it for core 0 on every rank, and remembers that."""
    device, meshes = original(*args, **kwargs)
    if getattr(device, "type", None) == DEVICE:
        getattr(torch, DEVICE).init()
        load_weights_in_one_thread()
    return device, meshes


def _shard_tied_weight_once(
    original: Callable[..., object], model: "PreTrainedModel", meshes: Any, plan: dict[str, str], *args: object
) -> object:
    """Stock shards the embedding and a tied head apart. If the shards are uneven, one of the two is never updated."""
    from transformers.distributed import fsdp

    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    names = {module: name for name, module in model.named_modules()}
    is_tied = head is not None and f"{names[head]}.weight" in (getattr(model, "all_tied_weights_keys", None) or {})
    if not is_tied or meshes.get_mesh("fsdp").device_type != DEVICE or plan.get(names[embedding]) != _STAYS_GATHERED:
        return original(model, meshes, plan, *args)
    head.weight = embedding.weight
    with overridden(fsdp, is_norm_and_head_pair=lambda *_: True):  # which makes one unit of all that stay gathered
        return original(model, meshes, plan | {names[head]: _STAYS_GATHERED}, *args)


def _shard_experts_evenly(
    original: Callable[..., object], module: torch.nn.Module, *, mesh: "DeviceMesh", **options: object
) -> object:
    """FSDP2 cuts a weight's first dimension and pads it to the number of ranks, which may be many times the experts.

    The last dimension is the one that the loader can cut too: it joins two projections along the middle one.
    """
    from torch.distributed.tensor import Shard

    if mesh.device_type != DEVICE:
        return original(module, mesh=mesh, **options)
    ranks = mesh.size(mesh.ndim - 1)

    def placement(weight: torch.Tensor) -> Shard | None:
        own = weight.to_local() if hasattr(weight, "to_local") else weight  # under expert parallelism
        return Shard(2) if own.ndim == 3 and own.size(0) % ranks and own.size(2) % ranks == 0 else None

    return original(module, mesh=mesh, **{"shard_placement_fn": placement} | options)


def _hash_shards(original: Callable[..., str], model: "PreTrainedModel") -> str:
    """The key of precomputed reference log-probs."""
    from neuron_hf.distributed import host_group
    from neuron_hf.model import shards

    if not (host_group.is_distributed() and shards.is_sharded(model)):
        return original(model)
    own = {name: x.to_local() if hasattr(x, "to_local") else x for name, x in model.state_dict().items()}
    return "".join(host_group.gather_objects(original(SimpleNamespace(state_dict=lambda: own))))


def _note_generation_batch(original: Callable[..., None], config: "TrainingArguments") -> None:
    config._generation_batch_was_given = getattr(config, "generation_batch_size", None) is not None
    sizes = config.parallelism_config
    if sizes is None or sizes.cp_size == 1 or sizes.sp_size > 1 or config.use_cpu or not hasattr(torch, DEVICE):
        return original(config)
    with overridden(config, parallelism_config=None):  # TRL refuses Accelerate's context parallelism, and gets ours
        original(config)


def _leave_unsharded_weights(original: Callable[..., None], trainer: "Trainer", model: "PreTrainedModel") -> None:
    layout = model.config.distributed_config
    if trainer.args.device.type != DEVICE or min(getattr(layout, "ep_size", 1), layout.tp_size) > 1:
        return original(trainer, model)
    from neuron_hf.distributed.replicas import Replicas

    trainer._neuron_replicas = Replicas(model)


def _training_step(original: Callable[..., object], trainer: "Trainer", *args: object, **kwargs: object) -> object:
    loss = original(trainer, *args, **kwargs)
    if (replicas := vars(trainer).get("_neuron_replicas")) and trainer.accelerator.sync_gradients:
        replicas.average_gradients()
    return loss
