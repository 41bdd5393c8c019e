"""From what the user typed to a checked job. Nothing is written or started here."""

import dataclasses
import json
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from neuron_hf import log
from neuron_hf.cli.clusters.cluster import Cluster, Kubernetes
from neuron_hf.distributed import cores
from neuron_hf.errors import UsageError
from neuron_hf.launch import layout, variables
from neuron_hf.launch.job import Job
from neuron_hf.recipes import catalog, export
from neuron_hf.recipes.spelling import unknown

OUTPUT = "{output}"
CARRIED = "/etc/neuron-hf"  # where a pod finds the files that come with its job
GRACE = 120  # the notice that a spot instance gets
_CACHE = "NEURON_HF_CACHE_DIR"


@dataclasses.dataclass(frozen=True)
class Request:
    words: list[str]  # a script and its arguments, or a recipe and its overrides
    name: str | None = None
    nodes: int | None = None
    cores: int | None = None
    config: str | None = None
    env: list[str] = dataclasses.field(default_factory=list)
    grace: int = GRACE


class Plan(NamedTuple):
    job: Job
    secrets: dict[str, str]
    files: dict[str, str]  # by name, for a cluster that cannot see this machine's
    doubts: list[str]  # about the cores
    words: list[str]  # the request's, with --nodes and --cores as a recipe's overrides


class _Work(NamedTuple):
    program: str
    is_module: bool
    arguments: list[str]
    config: dict[str, Any]
    files: dict[str, str]


def plan(request: Request, cluster: Cluster | None) -> Plan:
    settings, secrets = variables.collect(request.env)
    variables.refuse_hub_token([*request.words, request.name or ""], "the command")
    name = _name(request)
    folder = Path(cluster.folder if cluster else os.path.abspath("outputs"), "runs", name)
    volume = cluster.folder if isinstance(cluster, Kubernetes) else None
    work = (_recipe if catalog.is_recipe(request.words[0]) else _script)(request, folder / "output", volume)

    settings = {key: value for key, value in _settings(settings, cluster, folder).items() if key not in secrets}
    if (chosen := work.config.get("gpu_ids")) not in (None, "all"):
        settings[cores.VISIBLE] = str(chosen)  # as `accelerate launch` reads it
    visible = settings.get(cores.VISIBLE, "")
    nodes = request.nodes or work.config.get("num_machines", 1)
    configured = work.config.get("num_processes", 0) // work.config.get("num_machines", 1)
    ranks = request.cores or configured or len(cores.parse(visible)) or None
    if ranks is None and isinstance(cluster, Kubernetes):
        ranks = cluster.chips * cores.a_chip(settings)
    doubts = []
    if ranks:  # or else each node takes all of its cores, and checks them itself
        layout.resized(work.config, nodes, ranks)
        doubts = cores.check(ranks, visible, layout.tp_size(work.config), nodes)

    job = Job(
        name=name,
        program=work.program,
        is_module=work.is_module,
        arguments=work.arguments,
        directory=volume or os.getcwd(),
        folder=str(folder),
        nodes=nodes,
        cores=ranks,
        accelerate=layout.without_sizes(work.config),
        variables=settings,
        grace=request.grace,
    )
    variables.refuse_hub_token([job.text, *work.files.values()], "the job's files")
    return Plan(job, secrets, work.files, doubts, _sized(request) if work.is_module else request.words)


def _name(request: Request) -> str:
    if request.name is None:
        stem = re.sub(r"\.(py|ya?ml)$", "", os.path.basename(request.words[0]).lower())
        stem = re.sub(r"[^a-z0-9]+", "-", stem)[:28].strip("-") or "run"
        return f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", request.name):
        raise UsageError(
            f"{request.name!r} cannot name a run. Use up to 100 letters, digits, dots, dashes and underscores, "
            "with a letter or digit first."
        )
    return request.name


def _settings(given: dict[str, str], cluster: Cluster | None, folder: Path) -> dict[str, str]:
    ours = {"NEURON_HF_PROFILE_FOLDER": str(folder / "profile")}
    ours["TORCH_NEURONX_PROFILE_OUTPUT_DIR"] = str(folder / "profile")
    if cluster:
        ours[_CACHE] = os.path.join(cluster.folder, "cache")
    if isinstance(cluster, Kubernetes):
        ours["HF_HOME"] = os.path.join(cluster.folder, "huggingface")
        foreign = [name for name, value in given.items() if value[:1] == "/" and not _inside(value, cluster.folder)]
        for name in foreign:
            log.warn_once(f"{name} is not passed on: it names a path outside {cluster.folder}, which the pods mount")
        given = {name: value for name, value in given.items() if name not in foreign}
    return ours | {name: value for name, value in given.items() if value or name not in ours}


def _script(request: Request, output: Path, volume: str | None) -> _Work:
    script, *words = request.words
    files = {}
    if volume and os.path.isfile(script) and not _inside(script, volume):
        files, script = {"script.py": _source(Path(script))}, f"{CARRIED}/script.py"
    elif os.path.isfile(script):
        script = os.path.abspath(script)
    elif not script.endswith(".py") and not os.path.exists(script):
        raise unknown("command line", "script or recipe", script, catalog.names())
    elif not (volume and os.path.isabs(script)):  # it may be in the image or on the volume
        hint = ", or its absolute path in the pod" if volume else ""
        raise UsageError(f"{script} is not a file. Give a Python script{hint}.")
    arguments = [re.sub(rf"\A(-[\w-]+=)?{re.escape(OUTPUT)}\Z", lambda m: f"{m[1] or ''}{output}", w) for w in words]
    return _Work(script, False, arguments, layout.read(Path(request.config)) if request.config else {}, files)


def _source(script: Path) -> str:
    try:
        return script.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot send {script} to the pods: {error}. Save it as UTF-8.") from None


def _recipe(request: Request, output: Path, volume: str | None) -> _Work:
    if request.config:
        raise UsageError("A recipe brings its own Accelerate config. Leave out --config, and set hardware=... instead.")
    word, *overrides = _sized(request)
    recipe = catalog.resolve(word, overrides)
    ours = [] if "resume_from_checkpoint" in recipe.arguments else ["resume_from_checkpoint=true"]
    if recipe.arguments["output_dir"] == f"outputs/{recipe.name}":  # the catalog's default
        ours.append(f"output_dir={json.dumps(str(output), ensure_ascii=False)}")
    arguments, files = [word, *overrides, *ours], {}
    if volume:
        names_a_file = any(one.strip("'\"]").lower().endswith(catalog.SUFFIXES) for one in arguments)
        _warn_of_local_paths(recipe, volume)
        if names_a_file:
            files = {"recipe.yaml": export.standalone(catalog.resolve(word, arguments[1:]))}
            arguments = [f"{CARRIED}/recipe.yaml"]
    return _Work("neuron_hf.recipes", True, arguments, recipe.accelerate_config, files)


def _sized(request: Request) -> list[str]:
    sizes = {"hardware.nodes": request.nodes, "hardware.cores_per_node": request.cores}
    return [*request.words, *(f"{key}={size}" for key, size in sizes.items() if size)]


def _warn_of_local_paths(recipe: catalog.Recipe, volume: str) -> None:
    for key in ("model_name_or_path", "dataset_name"):
        path = str(recipe.arguments.get(key) or "")
        local = os.path.exists(path) and not _inside(path, volume)
        if local and not _inside(path, str(catalog.ROOT)):
            log.warn_once(f"{key} is {path}, on this machine. The pods have only their image and {volume}")


def _inside(path: str, folder: str) -> bool:
    return Path(os.path.abspath(path)).is_relative_to(folder)
