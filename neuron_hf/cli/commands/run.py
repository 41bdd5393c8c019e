"""`neuron-hf run`: start a script or recipe on all the nodes of a job."""

import argparse
from collections.abc import Callable
from types import ModuleType

from neuron_hf import log
from neuron_hf.cli.clusters import cluster, kubernetes, local, planning, slurm, tools
from neuron_hf.errors import UsageError
from neuron_hf.launch import node
from neuron_hf.recipes import catalog
from neuron_hf.rehearsal import jobs, preflight


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] SCRIPT.py [ARGUMENT ...]\n       %(prog)s [OPTIONS] RECIPE [key=value ...]"
    add = parser.add_argument
    add("--name", help="the run's name and folder; the same job under it resumes (default: a new one)")
    add("--nodes", type=_within(1, 4096), metavar="N", help="(default: as the recipe or config says, or 1)")
    add("--cores", type=_within(1, 1024), metavar="N", help="of each node (default: as they say, or all)")
    add("--config", metavar="FILE", help="a script's Accelerate config, for FSDP2 or tensor parallelism")
    add("--env", action="append", default=[], metavar="NAME", help="pass this variable on too, as a secret")
    add(
        "--grace",
        type=_within(1, 65535),  # Slurm's limit
        default=planning.GRACE,
        metavar="SECONDS",
        help="the time to save, after SIGTERM (default: %(default)s)",
    )
    add("--dry-run", action="store_true", help="check the job, its data and its options, print it, and start nothing")
    add("--no-checks", action="store_true", help="with --dry-run: do not try the script, data, rewards and options")
    add("--local", action="store_true", help="run on this machine, whatever cluster is remembered")
    add("--node", type=_within(0, 4095), metavar="I", help="with no scheduler: run here as node I, from 0")
    add("--first-node", metavar="HOST[:PORT]", help="with --node: where node 0 listens")
    add("job", nargs=argparse.REMAINDER, help=f"a script's argument {planning.OUTPUT} means the run's output folder")


def run(arguments: argparse.Namespace) -> int:
    words = arguments.job[1:] if arguments.job[:1] == ["--"] else arguments.job
    if not words:
        raise UsageError("Name a script or a recipe. `neuron-hf recipes` lists the recipes.")
    jobs.check_order(words[1:], not catalog.is_recipe(words[0]), ["--dry-run", "--no-checks", "--local"])
    by_hand = arguments.node is not None or arguments.first_node is not None
    target = None if arguments.local or by_hand else cluster.load()
    options = {name: getattr(arguments, name) for name in ("name", "nodes", "cores", "config", "env", "grace")}
    plan = planning.plan(planning.Request(words, **options), target)
    job = plan.job
    if target is None and (by_hand or job.nodes > 1):
        _check_place(arguments, job.nodes)
    if arguments.dry_run and not arguments.no_checks:
        for doubt in preflight.check(
            jobs.Job(plan.words[0], tuple(plan.words[1:])), sees_files=not isinstance(target, cluster.Kubernetes)
        ):
            log.warn_once(doubt)
    if target or arguments.dry_run:  # here, the ranks are about to say it
        for doubt in plan.doubts:
            log.warn_once(doubt)

    scheduler: ModuleType = slurm if isinstance(target, cluster.Slurm) else kubernetes
    if arguments.dry_run:
        tools.show(scheduler.describe(plan, target) if target else job.outline)
    elif target:
        tools.show(f"{scheduler.submit(plan, target)}\n  folder  {job.folder}")
    else:
        log.announce(f"run {job.name}, in {job.folder}")
        local.start(job, arguments.node or 0, arguments.first_node or "")
    return 0


def _check_place(arguments: argparse.Namespace, nodes: int) -> None:
    if None in (arguments.node, arguments.first_node, arguments.name):
        raise UsageError(
            f"A job of {nodes} node(s) with no scheduler needs --name, --node and --first-node on each of them. "
            "Or remember a cluster with `neuron-hf use`."
        )
    if arguments.node >= nodes:
        raise UsageError(f"--node counts from 0, so it must be below the job's {nodes} node(s). Set --nodes.")
    node.split_address(arguments.first_node)


def _within(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return number
