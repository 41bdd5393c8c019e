"""Notes the data that a job gives its trainer, which keeps only what it has cut to length."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from neuron_hf import imports
from neuron_hf.patching import wrap
from neuron_hf.recipes.declared import CUTTING, TRAINERS
from neuron_hf.rehearsal.schema import Survey

if TYPE_CHECKING:
    from transformers import Trainer


class GivenData:
    def __init__(self, kinds: Iterable[str] = CUTTING) -> None:
        self._given: dict[int, tuple[str, Any, Any]] = {}  # by the trainer's id
        for kind in kinds:
            imports.when_imported(f"trl.trainer.{kind}_trainer", partial(self._patch, kind))

    def survey(self, trainer: "Trainer") -> Survey | None:
        """None for a stream, which reading would use up, and for what only the job's own collator understands."""
        if id(trainer) not in self._given:
            return None
        import datasets

        from neuron_hf.rehearsal import survey
        from neuron_hf.shapes.warm_up import generators_kept

        kind, dataset, formatting = self._given[id(trainer)]
        settings = vars(trainer.args)
        is_prepared = not (settings.get("dataset_kwargs") or {}).get("skip_prepare_dataset")
        if not (isinstance(dataset, datasets.Dataset) and is_prepared) or survey.has_media(dataset.column_names):
            return None
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        with generators_kept():
            rows = survey.sample(dataset.with_format(None) if dataset.format["type"] != "custom" else dataset)
            return survey.of(rows, len(dataset), kind, settings, tokenizer, formatting)

    def _patch(self, kind: str, module: ModuleType) -> None:
        wrap(getattr(module, TRAINERS[kind]), "__init__", partial(self._init, kind), ExitStack())

    def _init(self, kind: str, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        self._given[id(args[0])] = kind, given.get("train_dataset"), given.get("formatting_func")
