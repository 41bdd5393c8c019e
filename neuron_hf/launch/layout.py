"""A job's Accelerate config: read from the user's file, and fitted to the nodes and cores that the job gets."""

import dataclasses
import difflib
import math
from pathlib import Path
from typing import Any

from neuron_hf import log
from neuron_hf.errors import UsageError
from neuron_hf.recipes import safe_yaml
from neuron_hf.recipes.spelling import unknown

_KINDS = ("NO", "MULTI_NEURON", "MULTI_GPU", "FSDP")
_WORDS = ("distributed_type", "mixed_precision", "downcast_bf16", "dynamo_backend", "gpu_ids")  # `no` is not false here
_AXES = ("dp_replicate", "dp_shard", "tp", "cp", "sp")
_DECIDED_BY_US = ("num_machines", "num_processes", "machine_rank", "main_process_ip", "main_process_port", "gpu_ids")


def read(path: Path) -> dict[str, Any]:
    """Faults are found here, and not after hours in a queue."""
    entries = safe_yaml.read(path)

    from accelerate.commands import launch
    from accelerate.commands.config.config_args import ClusterConfig
    from accelerate.utils import PrecisionType

    known = [*(field.name for field in dataclasses.fields(ClusterConfig)), "dynamo_backend", "fp16"]
    flags = {*vars(launch.launch_command_parser().parse_args(["script"])), "fsdp_ignored_modules"}
    config = {}
    for key, written, where in entries:
        if key not in known:
            raise unknown(where, "key", key, known)
        value = config[key] = _typed(key, written)
        if key in ("num_machines", "num_processes") and (type(value) is not int or value < 1):
            raise UsageError(f"{where}: {key} must be a whole number of 1 or more.")
        if key == "mixed_precision" and value not in (None, *PrecisionType.list()):
            raise UsageError(f"{where}: mixed_precision must be one of {', '.join(PrecisionType.list())}.")
        if key in ("fsdp_config", "parallelism_config") and value is not None:
            _check_section(key, value, where, flags)
    if config.get("distributed_type") not in _KINDS or config.get("use_cpu"):
        raise UsageError(f"{path} must have a distributed_type of {', '.join(_KINDS)}, and no use_cpu.")
    if config.get("compute_environment", "LOCAL_MACHINE") != "LOCAL_MACHINE":
        raise UsageError(f"{path} must have the compute_environment LOCAL_MACHINE, on a cluster too.")
    if config.get("num_processes", 0) % config.get("num_machines", 1):
        raise UsageError(f"{path}: num_processes counts all nodes, so it must be a multiple of num_machines.")
    return config


def without_sizes(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _DECIDED_BY_US}


def tp_size(config: dict[str, Any]) -> int:
    return size_of(config, "tp")


def resized(config: dict[str, Any], nodes: int, cores: int) -> dict[str, Any]:
    ranks = nodes * cores
    needed = math.prod(size_of(config, axis) for axis in _AXES)
    if needed not in (1, ranks):
        raise UsageError(
            f"The sizes in parallelism_config multiply to {needed}, but the job has {ranks} ranks. Make them equal."
        )
    kind = "FSDP" if config.get("distributed_type") == "FSDP" else "MULTI_NEURON" if ranks > 1 else "NO"
    return config | {"distributed_type": kind, "num_machines": nodes, "num_processes": ranks}


def size_of(config: dict[str, Any], axis: str) -> int:
    return (config.get("parallelism_config") or {}).get(f"parallelism_config_{axis}_size", 1)


def _typed(key: str, value: safe_yaml.Written) -> Any:
    if isinstance(value, dict):
        return {name: _typed(name, item) for name, item in value.items()}
    if key in _WORDS and isinstance(value, str) and value not in safe_yaml.NULLS:
        return str(value)
    return safe_yaml.infer(value)


def _check_section(section: str, values: object, where: str, flags: set[str]) -> None:
    if not isinstance(values, dict):
        raise UsageError(f"{where}: {section} must hold indented `key: value` lines.")
    prefix = "fsdp_" if section == "fsdp_config" else "parallelism_config_"
    for key, value in values.items():
        if section == "fsdp_config":
            if (name := prefix + key.removeprefix(prefix)) in flags:
                continue
            if difflib.get_close_matches(name, flags, cutoff=0.9):  # misspelt, so Accelerate would shard otherwise
                raise unknown(where, "key", name, flags)
            # Configs written by older releases hold keys that are gone.
            log.warn_once(f"{where}: `accelerate launch` has no option {key!r}, and may ignore it")
        elif not key.startswith(prefix) or key not in flags:  # Accelerate would ignore it, and train another layout
            raise unknown(where, "key", key, [flag for flag in flags if flag.startswith(prefix)])
        elif key.endswith("_size") and (type(value) is not int or value < 1):
            raise UsageError(f"{where}: {key} must be a whole number of 1 or more.")
