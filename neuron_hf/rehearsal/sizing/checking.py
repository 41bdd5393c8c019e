"""Takes a recipe as far as its run would get before the first step, with no weights. It uses up a process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from neuron_hf.errors import UsageError
from neuron_hf.recipes import runner
from neuron_hf.recipes.catalog import Recipe
from neuron_hf.rehearsal import progress, wording
from neuron_hf.rehearsal.sizing import reading, synthetic, trial


def run(recipe: Recipe, folder: Path, sees_files: bool) -> list[str]:
    """Returns warnings, and what could not be checked. Without `sees_files`, a file may be only in the pods."""
    doubts: list[str] = []
    progress.mark("checking the options and the data")
    trial.join(recipe, folder)
    parsed = runner.parse(recipe)
    for name in getattr(parsed.script, "reward_funcs", None) or []:
        with _doubting(doubts, "a reward function", refuses=sees_files or "." not in name):
            runner.reward_function(name)
    is_here = sees_files or os.path.exists(recipe.arguments.get("dataset_name") or "")
    with _doubting(doubts, "the data", refuses=is_here):
        _, survey, unread = reading.read(recipe)
        doubts += [*unread, *([wording.data(survey)] if survey and survey["share_over"] else [])]

    name, known = recipe.arguments["model_name_or_path"], len(doubts)
    with _doubting(doubts, "the model", refuses=sees_files and name.startswith(("/", ".", "~"))):
        synthetic.read_config(name, recipe.model_config, recipe.arguments.get("model_revision"))
    if len(doubts) == known:
        progress.mark("building the trainer on shapes alone")
        # Another model that it names may be out of reach, and then nothing more is known.
        is_alone = not any(map(recipe.arguments.get, ("reward_model_name_or_path", "teacher_model_name_or_path")))
        with _doubting(doubts, "the trainer", refuses=is_alone):
            trial.build(recipe, folder, synthetic.PROMPT_TOKENS)
    return doubts


@contextmanager
def _doubting(doubts: list[str], what: str, refuses: bool) -> Iterator[None]:
    """A refusal is the job's fault. Any other error, such as a missing package, may be this machine's."""
    try:
        yield
    except Exception as error:
        if refuses and isinstance(error, UsageError):
            raise
        if refuses and isinstance(error, ValueError | NotImplementedError | SyntaxError):
            raise UsageError(f"the run would stop at {what}: {error}") from error
        doubts.append(f"{what} could not be checked here: {error}")
