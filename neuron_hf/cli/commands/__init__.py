"""The `neuron-hf` command. Each subcommand is a module here with `add_arguments(parser)` and `run(arguments) -> int`.

Only the one that is called gets imported, so help and the launcher never wait for torch.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from neuron_hf import __version__
from neuron_hf.errors import UsageError
from neuron_hf.recipes.spelling import without_credentials

COMMANDS = {
    "recipes": "List the recipes, or print one resolved",
    "list": "List the models, tasks and hardware that a recipe can name",
    "rehearse": "Try a job on the emulator: whether it works and fits, and its time and cost",
    "use": "Remember a cluster",
    "run": "Start a recipe or script, here or on the cluster",
    "export": "Merge an adapter into its model, and write plain weights",
    "precompile": "Compile a job's programs without training",
    "cache": "List, prune, push and pull the compile cache",
    "doctor": "Check this machine's set-up",
    "verify": "Test what neuron-hf assumes of the device",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else [*argv]  # here `list` may be the command's module
    parser = argparse.ArgumentParser(prog="neuron-hf", description="Hugging Face training on AWS Trainium.")
    parser.add_argument("--version", action="version", version=f"neuron-hf {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=purpose, description=f"{purpose}.", allow_abbrev=False)
        if words[:1] == [name]:
            importlib.import_module(f"{__name__}.{name}").add_arguments(subparser)
    if not words:
        parser.print_help(sys.stderr)
        return 2
    arguments, unknown = parser.parse_known_args(words)
    if unknown:  # argparse would show the usage of `neuron-hf`, which has none of the command's options
        subparsers.choices[arguments.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return importlib.import_module(f"{__name__}.{words[0]}").run(arguments)
    except UsageError as error:
        print(f"neuron-hf {words[0]}: {without_credentials(str(error))}", file=sys.stderr)
        return 2
