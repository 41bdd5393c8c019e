"""How much of a recipe one machine can emulate."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from neuron_hf.errors import UsageError
from neuron_hf.hardware import CORES_A_CHIP
from neuron_hf.rehearsal.jobs import Job
from neuron_hf.rehearsal.wording import size

if TYPE_CHECKING:
    from neuron_hf.recipes.catalog import Recipe

MOST_RANKS = CORES_A_CHIP  # the emulator is one chip
MOST_REPLICAS = 2  # further replicas repeat the second one's programs and memory


def emulable(job: Job) -> tuple[Job, list[str]]:
    """The recipe as it can run here, and notes on what was changed."""
    recipe, notes = job.recipe(), []
    stated = recipe.hardware
    shapes_only = (
        "With --shapes-only before the recipe, the same command sizes it in full, from the model's config alone."
    )
    if stated.sharded and stated.cores > MOST_RANKS:
        raise UsageError(
            f"{recipe.name} is laid out for {stated}, and the emulator has {MOST_RANKS} cores. {shapes_only}"
        )
    if not stated.sharded and stated.cores > MOST_REPLICAS:
        job = job._replace(arguments=(*job.arguments, "hardware.nodes=1", f"hardware.cores_per_node={MOST_REPLICAS}"))
        notes.append(f"{MOST_REPLICAS} of its {stated.cores} replicas ran. The estimates are for all of them.")
    needed, there = _least_bytes(recipe) * job.recipe().hardware.dp_replicate, _host_bytes()
    if needed > there:
        raise UsageError(
            f"{recipe.name} needs over {size(needed)} of memory, and this machine has {size(there)}. {shapes_only}"
        )
    return job, notes


def _least_bytes(recipe: "Recipe") -> int:
    """Of the weights and their training state. A lower bound, which only saves a long download that must fail."""
    config = (recipe.model_config or {}).get("text_config", recipe.model_config) or {}
    width, inner = (
        config.get("hidden_size", 0),
        config.get("moe_intermediate_size") or config.get("intermediate_size", 0),
    )
    experts = config.get("num_experts") or config.get("num_local_experts") or 1
    layer = width * (2 * width + 3 * (inner or 0) * experts)
    weights = config.get("vocab_size", 0) * width + config.get("num_hidden_layers", 0) * layer
    each = 4 if recipe.arguments.get("dtype", "float32") == "float32" else 2
    return weights * each * (1 if recipe.arguments.get("use_peft") else 4)


def _host_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # a container's limit
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return physical
