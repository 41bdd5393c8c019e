"""Sizes a script as the recipe that has its trainer's settings. Importing this loads no torch."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neuron_hf import hardware
from neuron_hf.errors import UsageError
from neuron_hf.launch import layout
from neuron_hf.recipes import catalog
from neuron_hf.recipes.layout import Hardware
from neuron_hf.rehearsal import estimates, jobs, progress, sizing
from neuron_hf.rehearsal import run as rehearsal
from neuron_hf.rehearsal.sizing import process
from neuron_hf.rehearsal.sizing.results import Reading, Sizing

_DOUBT = (
    "the script is sized as TRL's stock trainer with its settings, without its own changes to the model or the loss"
)


def hardware_of(config_file: Path | None, ranks: int | None) -> dict[str, object]:
    """As a recipe states it."""
    config = layout.read(config_file) if config_file else {}
    nodes = 1 if ranks else config.get("num_machines", 1)
    cores = (ranks or config.get("num_processes", 1)) // nodes
    sizes = {axis: layout.size_of(config, axis) for axis in ("dp_shard", "tp", "cp")}
    is_sharded = config.get("distributed_type") == "FSDP" and not config.get("parallelism_config")
    is_small = nodes == 1 and cores <= hardware.instance(rehearsal.DEFAULT_INSTANCE).cores
    keys = {"instance": rehearsal.DEFAULT_INSTANCE if is_small else "trn2.48xlarge", "nodes": nodes}
    return keys | {"cores_per_node": cores} | sizes | ({"dp_shard": "all"} if is_sharded else {})


def size(
    job: jobs.Job, stated: dict[str, object], overrides: Sequence[str], prices: estimates.Prices
) -> tuple[Sizing, Hardware]:
    with tempfile.TemporaryDirectory(prefix="neuron-hf-") as name:
        scratch, recipe = Path(name), Path(name, f"{Path(job.target).name}.yaml")
        keys = {"trainer": "sft", "model_name_or_path": "unknown", "dataset_name": sizing.NO_DATA, "hardware": stated}
        recipe.write_text(json.dumps(keys))
        place = catalog.resolve(recipe, [word for word in overrides if word.startswith("hardware")]).hardware
        found = _settings(job, place, scratch)
        for key, config in found["configs"].items():
            (scratch / key).mkdir()
            (scratch / key / "config.json").write_text(config)
            keys[key] = str(scratch / key)
        keys["hardware"] = stated | found["hardware"]
        recipe.write_text(json.dumps(keys | found["keys"], ensure_ascii=False), encoding="utf-8")
        known = Reading(found["rows"], found["survey"], (_DOUBT,))
        return sizing.size(str(recipe), overrides, prices=prices, known=known), place


def _settings(job: jobs.Job, place: Hardware, scratch: Path) -> dict[str, Any]:
    log, driver = scratch / rehearsal.LOG, f"{__package__}.translation:Translation"
    with open(log, "wb") as output, progress.following(log, "running the script without weights, up to `train`"):
        variables = process.changes(place.instance)
        outcome = jobs.run(job, driver, {"ranks": place.data_ranks}, scratch, variables=variables, output=output)
    found = outcome.results.get(0) or {}
    if "keys" not in found:
        raise UsageError(found.get("refusal") or f"{job.target} failed before it trained:\n{rehearsal.tail(log, job)}")
    return found
