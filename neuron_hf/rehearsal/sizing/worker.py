"""The process that sizes a job: `python -m neuron_hf.rehearsal.sizing.worker FOLDER`. It forks for each trial."""

import gc
import importlib
import multiprocessing
import pickle
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from neuron_hf import activation, hardware
from neuron_hf.errors import UsageError
from neuron_hf.recipes import catalog
from neuron_hf.rehearsal.sizing import advice
from neuron_hf.rehearsal.sizing.results import GIB, Sizing, Trial


def size(word: str, overrides: Sequence[str], prompt_tokens: int) -> Sizing:
    """This process must have the emulator, and must not have used it."""
    recipe = catalog.resolve(word, overrides)
    gib = hardware.instance(recipe.hardware.instance).gib_a_core

    def try_with(more: Sequence[str]) -> Trial:
        from neuron_hf.rehearsal.sizing import trial

        importlib.import_module(f"trl.trainer.{recipe.trainer}_trainer")  # once, for all trials
        gc.freeze()
        forks = multiprocessing.get_context("fork")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, forks) as process:
            changed = catalog.resolve(word, [*overrides, *more])
            try:
                return process.submit(trial.run, changed, Path(folder), prompt_tokens).result()
            except UsageError:
                raise
            except Exception as error:  # mostly TRL's or PEFT's refusal of a setting
                raise UsageError(f"{recipe.name} failed on shapes alone. {type(error).__name__}: {error}") from error

    first = try_with([])
    is_short = first.peak_bytes > gib * GIB
    return Sizing(
        name=recipe.name,
        hardware=str(recipe.hardware),
        parameters=first.parameters,
        global_batch=advice.Choice(recipe.hardware, first.settings).global_batch,
        capacity_bytes=gib * GIB,
        peak_bytes=first.peak_bytes,
        phase=first.phase,
        parts=first.parts,
        assumptions=first.assumptions,
        suggestion=advice.suggest(recipe, first, gib * GIB, try_with) if is_short else None,
        quantized=advice.quantized(recipe, first, gib * GIB, try_with) if is_short else None,
    )


def main(folder: Path) -> None:
    activation.import_torch()
    answer: Sizing | UsageError
    try:
        answer = size(*pickle.loads((folder / "request").read_bytes()))
    except UsageError as error:
        answer = error
    (folder / "answer").write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
