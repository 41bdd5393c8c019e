"""`neuron-hf list [models|tasks|hardware]`: the parts that a recipe is made of."""

import argparse
from collections.abc import Iterator

from tabulate import tabulate

from neuron_hf import hardware
from neuron_hf.recipes import catalog

Rows = Iterator[tuple[object, ...]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", choices=_TABLES, help="(default: all three)")
    parser.epilog = "Use them in a recipe's file, or after its name: qwen3-0.6b-sft task=kto hardware=trn2.48xlarge"


def run(arguments: argparse.Namespace) -> int:
    chosen = [_TABLES[arguments.kind]] if arguments.kind else _TABLES.values()
    print("\n\n".join(tabulate(rows(), "firstrow", "plain", disable_numparse=True) for rows in chosen))
    return 0


def _models() -> Rows:
    yield "model=", "On the Hub (for any other, set model_name_or_path)"
    for name in catalog.names(catalog.PARTS["model"]):
        yield name, catalog.part("model", name)["model_name_or_path"]


def _tasks() -> Rows:
    yield "task=", "What it does", "Its dataset_name"
    for name in catalog.names(catalog.PARTS["task"]):
        keys = catalog.part("task", name)
        yield name, keys["description"], keys.get("dataset_name", "")


def _hardware() -> Rows:
    yield "hardware=", "Layout", "Memory of a core"
    recipe = catalog.names()[0]  # any will do, since a choice of hardware replaces its own
    for name in [*catalog.names(catalog.PARTS["hardware"]), *hardware.INSTANCES]:
        layout = catalog.resolve(recipe, [f"hardware={name}"]).hardware
        yield name, layout, f"{hardware.instance(layout.instance).gib_a_core} GiB"


_TABLES = {"models": _models, "tasks": _tasks, "hardware": _hardware}
