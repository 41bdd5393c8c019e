"""`neuron-hf export FOLDER OUTPUT`"""

import argparse
import os
import sys
from pathlib import Path

from neuron_hf.errors import UsageError

_ADAPTER, _MODEL = "adapter_config.json", "config.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="a run's output or a checkpoint, with an adapter or a whole model")
    add("output", type=Path, metavar="OUTPUT", help="a new folder, for the weights, the config and the tokenizer")
    add("--base", metavar="MODEL", help="the model to merge into (default: the one that the adapter names)")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="(default: as the model is stored)")
    parser.epilog = "It runs on the CPU of any machine, and needs enough memory to hold the model."


def run(arguments: argparse.Namespace) -> int:
    folder, output = arguments.folder, arguments.output
    is_adapter = (folder / _ADAPTER).is_file()
    if not (is_adapter or (folder / _MODEL).is_file()):
        inside = sorted((*folder.glob(f"*/{_ADAPTER}"), *folder.glob(f"*/{_MODEL}")), key=os.path.getmtime)
        fix = f"Did you mean {inside[-1].parent}?" if inside else "Name the folder that `save_model` wrote."
        raise UsageError(f"there is no {_ADAPTER} and no {_MODEL} in {folder}. {fix}")
    if arguments.base and not is_adapter:
        raise UsageError(f"{folder} holds a whole model, and no adapter to merge. Leave out --base.")
    if os.path.lexists(output) and (not output.is_dir() or any(output.iterdir())):
        raise UsageError(f"{output} is in use. Give a new or empty folder.")
    if "torch" not in sys.modules:
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # a run may be holding the cores
    from neuron_hf.cli import merging

    print(merging.export(folder, output, is_adapter, arguments.base, arguments.dtype))
    return 0
