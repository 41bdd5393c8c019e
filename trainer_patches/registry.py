"""Applies each adapter as soon as its target module has been imported.

An adapter is a module in a folder of this package, with `needed(module) -> bool` and `apply(module, undo)`.
"""

import contextlib
import functools
import importlib
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

from neuron_hf import backend, gates, imports, log, settings, upstream
from neuron_hf.upstream.names import ASYNC_GRPO, COMMANDS, NAMES, RUN, Name

_FOLDERS = ("trainer", "generation", "distributed", "checkpoints", "compat")
_WAY_OUT = (
    "Upgrade neuron-hf, or go back to an earlier release of that library. `neuron-hf doctor` lists what is amiss."
)
_GENERATING = ("grpo", "rloo", "distillation")
_TRAINERS = ("sft", "dpo", "kto", "reward", *_GENERATING)


def _trl(kind: str, *trainers: str) -> tuple[str, ...]:
    return tuple(f"trl.trainer.{trainer}_{kind}" for trainer in trainers)


# Adapter name: the upstream modules that it patches. Adapters of one module apply in this order.
ADAPTERS: dict[str, tuple[str, ...]] = {
    "padding": _trl("config", *_TRAINERS),
    "static_compile": ("accelerate.utils.dataclasses", "transformers.modeling_utils"),
    "checkpoint_outside_graph": ("transformers.modeling_layers",),
    "checkpoint_replay": ("transformers.modeling_layers",),
    "static_cache": ("transformers.cache_utils",),
    "generation": ("transformers.generation.utils",),
    "activation_offloading": ("trl.models.activation_offloading",),
    "fused_head": ("trl.trainer.utils", *_trl("trainer", "sft", "distillation")),
    "model_copies": ("trl.trainer.utils",),
    "env_report": ("trl.scripts.env",),
    "peft_loading": ("peft.utils.save_and_load",),
    "checkpoint_rng": ("transformers.trainer",),
    "portable_checkpoints": ("transformers.trainer",),
    "sharded_checkpoints": ("transformers.trainer",),
    "durable_checkpoints": ("transformers.trainer_utils", "transformers.trainer", "accelerate.commands.launch"),
    "dataset_split": ("trl.scripts.utils",),
    "device_map": ("transformers.modeling_utils", "trl.trainer.utils", *_trl("trainer", "distillation")),
    "pipeline_device": ("transformers.pipelines.base",),
    "compiled_models": ("peft.mapping_func", "peft.peft_model", "transformers.trainer", *_trl("trainer", *_TRAINERS)),
    "gpu_arguments": ("transformers.training_args", "transformers.trainer"),
    "loss_scaling": ("accelerate.state", "transformers.modeling_utils"),
    "flattened_samples": ("transformers.modeling_utils",),
    "batch_size_search": ("accelerate.utils.memory",),
    "gpu_kernels": ("transformers.modeling_utils",),
    "four_bits": ("transformers.modeling_utils",),
    "stored_size": (
        *("transformers.modeling_utils", "transformers.trainer", "peft.tuners.tuners_utils"),
        *_trl("trainer", *_TRAINERS),
    ),
    "cuda_calls": ("transformers.modeling_utils",),
    "vllm_server": ("trl.generation.vllm_client", *_trl("trainer", *_GENERATING)),
    "async_grpo": (ASYNC_GRPO,),
    "core_groups": (
        "accelerate.state",
        "accelerate.parallelism_config",
        "transformers.distributed.configuration_utils",
    ),
    "host_collectives": ("accelerate.utils.operations", "transformers.trainer_pt_utils"),
    "sharded_loading": (
        "transformers.trainer",
        "transformers.modeling_utils",
        *_trl("config", "grpo", "rloo"),
        *_trl("trainer", *_TRAINERS),
    ),
    "fixed_path": ("transformers.trainer", "trl.trainer.utils", *_trl("trainer", "dpo", "kto")),
    "row_layout": ("transformers.modeling_layers",),
    "accelerate_loop": ("accelerate.accelerator",),
    "optimizer_step": ("accelerate.accelerator",),
    "host_saving": ("transformers.modeling_utils",),
    "run_summary": ("transformers.trainer",),
}
# Without these a run would give other numbers than on a GPU, so it stops if one does not fit.
ESSENTIAL = frozenset(
    {
        "padding",
        "checkpoint_replay",
        "model_copies",
        "dataset_split",
        "gpu_arguments",
        "loss_scaling",
        "flattened_samples",
    }
)


class Outcome(NamedTuple):
    state: Literal["applied", "not needed", "disabled", "failed"]
    reason: str = ""


outcomes: dict[tuple[str, str], Outcome] = {}  # by adapter and target
_undo = contextlib.ExitStack()


def watch_imports() -> None:
    """A module's names are checked before its adapters apply. Torch's wait for a library that we adapt."""
    for library in ("transformers", "accelerate"):
        imports.when_imported(library, lambda _: _watch_names())
    for name, targets in ADAPTERS.items():
        for target in targets:
            imports.when_imported(target.partition(".")[0], functools.partial(_report_if_moved, name, target))
            imports.when_imported(target, functools.partial(_schedule, name))


def module_of(name: str) -> str:
    folder = next(folder for folder in _FOLDERS if Path(__file__).with_name(folder).joinpath(f"{name}.py").exists())
    return f"{__package__}.{folder}.{name}"


def usable(name: str) -> bool:
    """False if the adapter is turned off, or failed on anything imported so far."""
    return not (_disabled(name) or _first_failure(name))


def undo_all() -> None:
    _undo.close()
    outcomes.clear()
    _watch_names.cache_clear()


@functools.cache
def _watch_names() -> None:
    by_module: dict[str, list[Name]] = {}
    for name in NAMES:
        if name.needed_by != COMMANDS:
            by_module.setdefault(name.module, []).append(name)
    for module, names in by_module.items():
        imports.when_imported(module.partition(".")[0], functools.partial(_check_module, module, names))
        imports.when_imported(module, functools.partial(_check_names, names))


def _check_module(module: str, names: list[Name], package: ModuleType) -> None:
    if not (imports.submodule_exists(package, module) or upstream.is_yet_to_come(module)):
        _report_missing(names)


def _check_names(names: list[Name], module: ModuleType) -> None:
    _report_missing([name for name in names if upstream.is_missing(name, module)])


def _report_missing(names: list[Name]) -> None:
    for name in names if names and backend.available() else ():
        if name.needed_by != RUN:
            failure = _disabled(name.needed_by) or _failed(name.needed_by, name.module, f"{name} is gone")
            outcomes[name.needed_by, name.module] = failure
        elif not all(map(_disabled, ADAPTERS)):
            gates.close(f"neuron-hf relies on {name}, which this release lacks. {_WAY_OUT}")


def _report_if_moved(name: str, target: str, package: ModuleType) -> None:
    """The hook of a module that no longer exists never fires, so its absence has to be looked for."""
    if not imports.submodule_exists(package, target) and backend.available():
        is_early = upstream.is_yet_to_come(target)
        outcomes[name, target] = _disabled(name) or (
            Outcome("not needed") if is_early else _failed(name, target, "there is no such module")
        )


def _schedule(name: str, module: ModuleType) -> None:
    # It may have been the adapter's own import that loaded the target.
    imports.after_running_import(module_of(name), functools.partial(_apply, name, module))


def _apply(name: str, module: ModuleType) -> None:
    if backend.available():
        outcomes[name, module.__name__] = _disabled(name) or _attempt(name, module)


def _attempt(name: str, module: ModuleType) -> Outcome:
    # Its hook may have been set before that of the names.
    _check_names([each for each in NAMES if (each.needed_by, each.module) == (name, module.__name__)], module)
    if failure := _first_failure(name):
        return failure
    try:
        adapter = importlib.import_module(module_of(name))
        if not adapter.needed(module):
            return Outcome("not needed")
        with contextlib.ExitStack() as undo:  # a failure half-way leaves the target as it was
            adapter.apply(module, undo)
            _undo.enter_context(undo.pop_all())
    except Exception as error:
        return _failed(name, module.__name__, f"{type(error).__name__}: {error}")
    return Outcome("applied")


def _disabled(name: str) -> Outcome | None:
    return Outcome("disabled", "NEURON_HF_DISABLE") if name in settings.disabled_adapters(set(ADAPTERS)) else None


def _first_failure(name: str) -> Outcome | None:
    return next((x for (adapter, _), x in outcomes.items() if adapter == name and x.state == "failed"), None)


def _failed(name: str, target: str, reason: str) -> Outcome:
    message = f"the adapter `{name}` does not fit this release of {target}"
    if name in ESSENTIAL:
        gates.close(f"neuron-hf would give wrong numbers, since {message} ({reason}). {_WAY_OUT}")
    elif not _first_failure(name):
        log.warn_once(f"{message} and is off ({reason})")
    return Outcome("failed", reason)
