"""The process that sizes or checks a job: `python -m neuron_hf.rehearsal.sizing.worker FOLDER`.

It forks for each trial.
"""

import gc
import importlib
import itertools
import multiprocessing
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from neuron_hf import activation, hardware
from neuron_hf.errors import UsageError
from neuron_hf.recipes import catalog
from neuron_hf.recipes.catalog import Recipe
from neuron_hf.rehearsal import estimates, progress
from neuron_hf.rehearsal.sizing import advice, timing
from neuron_hf.rehearsal.sizing.results import GIB, Reading, Sizing, Trial

T = TypeVar("T")
_UNREAD = Reading()


def size(
    word: str,
    overrides: Sequence[str],
    prompt_tokens: int | None,
    known: Reading | None = _UNREAD,
    prices: estimates.Prices | None = None,
) -> Sizing:
    """This process must have the emulator, and must not have used it. If nothing is `known`, it reads the data."""
    from neuron_hf.rehearsal.sizing import reading, synthetic, trial

    recipe, numbers = catalog.resolve(word, overrides), itertools.count(1)
    capacity = hardware.instance(recipe.hardware.instance).gib_a_core * GIB
    progress.mark("loading the trainer" if known else "reading the data")
    rows, data, doubts = known or _apart(recipe, reading.read, recipe)
    longest_prompt = prompt_tokens or (data["longest"] if data else synthetic.PROMPT_TOKENS)

    def try_with(more: Sequence[str]) -> Trial:
        progress.mark(f"trying change {next(numbers)}, since it does not fit" if more else "two steps on shapes alone")
        with tempfile.TemporaryDirectory() as folder:
            return _apart(recipe, trial.run, catalog.resolve(word, [*overrides, *more]), Path(folder), longest_prompt)

    first = try_with([])
    assert first.load is not None
    is_short = first.peak_bytes > capacity
    suggestion = advice.suggest(recipe, first, capacity, try_with) if is_short else None
    needs_other_hardware = is_short and (suggestion is None or suggestion.hardware != str(recipe.hardware))
    run = timing.run_of(first.load, recipe.hardware, first.settings, recipe.arguments, rows, data, first.peak_bytes)
    lengths = "the data's lengths" if data else "those lengths"
    for_time = f"for the time, {lengths}{', completions that run to the limit' * bool(first.load.scored_completion)}"
    return Sizing(
        name=recipe.name,
        hardware=str(recipe.hardware),
        parameters=first.parameters,
        global_batch=advice.Choice(recipe.hardware, first.settings).global_batch,
        capacity_bytes=capacity,
        peak_bytes=first.peak_bytes,
        phase=first.phase,
        parts=first.parts,
        assumptions=(*first.assumptions, f"{for_time} and one compiled shape; a long run plans a few more", *doubts),
        suggestion=suggestion,
        quantized=advice.quantized(recipe, first, capacity, try_with) if is_short else None,
        shorter=advice.shorter(recipe, first, capacity, try_with) if needs_other_hardware else None,
        has_adapter=bool(recipe.arguments.get("use_peft")),
        data=data,
        estimates=tuple(estimates.of(run, prices or {})),
    )


def check(word: str, overrides: Sequence[str], sees_files: bool) -> list[str]:
    from neuron_hf.rehearsal.sizing import checking

    with tempfile.TemporaryDirectory() as folder:
        return checking.run(catalog.resolve(word, overrides), Path(folder), sees_files)


def _apart(recipe: Recipe, function: Callable[..., T], *arguments: object) -> T:
    importlib.import_module(f"trl.trainer.{recipe.trainer}_trainer")  # once, for all trials
    gc.freeze()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(function, *arguments).result()
        except UsageError:
            raise
        except Exception as error:  # mostly TRL's or PEFT's refusal of a setting
            raise UsageError(f"{recipe.name} failed on shapes alone. {type(error).__name__}: {error}") from error


def main(folder: Path) -> None:
    activation.import_torch()
    name, arguments = pickle.loads((folder / "request").read_bytes())
    functions: dict[str, Callable[..., object]] = {"size": size, "check": check}
    try:
        answer = functions[name](*arguments)
    except UsageError as error:
        answer = error
    (folder / "answer").write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
