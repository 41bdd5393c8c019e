"""Writes docs/reference.md from the code: `python -m tests.docs.reference`."""

import argparse
import ast
import importlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from benchmarks.pages import DOCS, table
from neuron_hf import hardware, settings
from neuron_hf.cli import commands
from neuron_hf.recipes import catalog
from neuron_hf.rehearsal import sizing
from neuron_hf.trainer_patches import registry

PAGE = DOCS / "reference.md"
INTRODUCTION = """\
# Reference

<!-- Written by `python -m tests.docs.reference`. Change the code, not this page. -->

The public interface is what this page lists, the keys of [the logs](monitoring.md#in-the-logs) and of
[`report.json`](rehearsal.md#reportjson), and the Python names that the manual shows. All else is internal."""
# The code says which keys there are, and this what they mean.
KEYS = {
    "extends": "A recipe to start from. In a task, model or hardware file, another of its kind.",
    "recipe_version": f"The format, {catalog.VERSION} by default. A newer one is refused.",
    "task": "One or more [tasks](#tasks).",
    "model": "One of [the models](#models). For any other, set `model_name_or_path`.",
    "hardware": "One of [the layouts or instances](#hardware), or a mapping of the `hardware.*` keys.",
    "description": "A line for the list of recipes.",
    "trainer": f"One of {', '.join(f'`{name}`' for name in catalog.TRAINERS)}. A task sets it.",
    "model_config": "`model_type` and the dimensions, for sizing with no download. Training never reads it.",
    "dataset_columns": "[Makes TRL's columns](recipes.md#use-your-data) from the data's.",
    "env": "Environment variables, set in each rank before torch is imported.",
    "hardware.instance": "The instance type.",
    "hardware.nodes": "The number of instances.",
    "hardware.cores_per_node": "The cores to use on each. One rank runs on each core.",
    "hardware.dp_shard": "FSDP2 ranks, or `all` that `tp` and `cp` leave. The remaining cores hold replicas.",
    "hardware.tp": "[Tensor-parallel](distributed.md#tensor-parallelism) ranks.",
    "hardware.cp": "[Context-parallel](distributed.md#context-parallelism) ranks.",
    "hardware.ep": "[Expert-parallel](distributed.md#expert-parallelism) ranks.",
    sizing.PROMPT_KEY: "After `rehearse --shapes-only`: the length of GRPO's prompts.",
    sizing.DATA_KEY: "After `rehearse --shapes-only`: `false` leaves the data unread.",
}


def parser_of(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"neuron-hf {name}", add_help=False)
    importlib.import_module(f"{commands.__name__}.{name}").add_arguments(parser)
    return parser


def _arguments(parser: argparse.ArgumentParser, before: str = "") -> Iterator[tuple[str, str]]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for choice in action._choices_actions:
                yield f"`{choice.dest}`", choice.help
                yield from _arguments(action.choices[choice.dest], f"{choice.dest} ")
        elif not isinstance(action, argparse._HelpAction):
            choices = [*map(str, action.choices or ())]
            value = action.metavar or "|".join(choices) or action.dest.upper()
            words = " ".join([*action.option_strings, *[value] * (action.nargs != 0)])
            meaning = (action.help or "") % (vars(action) | {"choices": ", ".join(choices)})
            shown = " or ".join(f"`{each}`" for each in f"{before}{words}".split("|"))  # a bar would end the cell
            yield shown, meaning + " (required)" * (action.required and bool(action.option_strings))


def _commands() -> Iterator[str]:
    yield "## Commands"
    yield "`neuron-hf --version` prints the release. A command that is used wrongly exits with status 2."
    for name, purpose in commands.COMMANDS.items():
        parser = parser_of(name)
        yield f"### neuron-hf {name}"
        yield f"{purpose}. {parser.epilog or ''}".strip()
        if rows := list(_arguments(parser)):
            yield table(["Argument", "Meaning"], rows)


def _recipes() -> Iterator[str]:
    yield "## Recipes"
    yield "[Size a job](sizing.md#the-shipped-recipes) gives the memory of each."
    yield table(
        ["Recipe", "What it does", "Data", "Hardware"],
        [
            (f"`{one.name}`", one.description, f"`{_data_of(one)}`", one.hardware)
            for one in map(catalog.resolve, catalog.names())
        ],
    )
    yield "### Keys"
    yield "Every argument of the trainer's `trl` command is a key, and so are these."
    yield "`extends`, `task`, `model` and `hardware` also take a `.yaml` path, relative to the file that names it."
    keys = ["extends", "recipe_version", *catalog.PARTS, *catalog.OWN_KEYS, sizing.PROMPT_KEY, sizing.DATA_KEY]
    yield table(["Key", "Meaning"], [(f"`{key}`", KEYS[key]) for key in keys])
    yield "### Tasks"
    yield table(["Task", "What it does"], _parts("task", "description"))
    yield "### Models"
    yield "These have a short name and known dimensions. [Other models](models.md) work too."
    yield table(["Model", "On the Hub"], _parts("model", "model_name_or_path"))
    yield "### Hardware"
    places = [*catalog.names(catalog.PARTS["hardware"]), *hardware.INSTANCES]
    layouts = [(f"`{name}`", catalog.resolve(catalog.names()[0], [f"hardware={name}"]).hardware) for name in places]
    yield table(["Hardware", "Layout"], layouts)


def _data_of(recipe: catalog.Recipe) -> str:
    return recipe.arguments["dataset_name"].removeprefix(f"{catalog.ROOT}/")


def _parts(kind: str, key: str) -> list[tuple[str, object]]:
    return [(f"`{name}`", catalog.part(kind, name)[key]) for name in catalog.names(catalog.PARTS[kind])]


def _adapters() -> Iterator[str]:
    yield "## Adapters"
    yield (
        "Each is [applied by itself](architecture.md#how-it-activates) where the installed release needs it, and "
        "`neuron-hf doctor` shows which are. A run stops if an essential one does not fit that release."
    )
    rows = [(f"`{name}`", _purpose(name), "yes" * (name in registry.ESSENTIAL)) for name in sorted(registry.ADAPTERS)]
    yield table(["Adapter", "What it does", "Essential"], rows)


def _purpose(adapter: str) -> str:
    """Read and not imported, since an adapter may need a library that is not installed."""
    source = Path(importlib.util.find_spec(registry.module_of(adapter)).origin).read_text()
    return " ".join(ast.get_docstring(ast.parse(source)).split("\n\n")[0].split())


def page() -> str:
    variables = table(
        ["Variable", "Effect"], [(f"`{name}`", text) for name, text in sorted(settings.VARIABLES.items())]
    )
    return "\n\n".join([INTRODUCTION, *_commands(), "## Variables", variables, *_recipes(), *_adapters()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
