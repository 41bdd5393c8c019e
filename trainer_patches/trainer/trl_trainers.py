"""Which TRL trainer this is, and which models it holds."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from neuron_hf.model import origins
from neuron_hf.model.wrappers import core, uncompiled
from neuron_hf.upstream.names import ASYNC_GRPO

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer

GENERATING = ("grpo", "rloo", "distillation")
KINDS = ("sft", "dpo", "kto", "reward", *GENERATING)
COUNTING_TP_RANKS = ("sft", "dpo", "kto", "reward")  # these divide their count of tokens by the size of a group


def stock_class(trainer: Trainer) -> type | None:
    modules = {f"trl.trainer.{kind}_trainer" for kind in KINDS}
    return next((cls for cls in type(trainer).__mro__ if cls.__module__ in modules), None)


def kind_of(trainer: Trainer) -> str | None:
    cls = stock_class(trainer)
    return None if cls is None else cls.__module__.rpartition(".")[2].removesuffix("_trainer")


def is_async(trainer: Trainer) -> bool:
    return any(cls.__module__ == ASYNC_GRPO for cls in type(trainer).__mro__)


def own_methods(trainer: Trainer) -> set[str]:
    """The methods that are not upstream's: a subclass's, and those set on the instance or patched into a class."""
    lineage = type(trainer).__mro__
    stock = stock_class(trainer) or next(cls for cls in lineage if cls.__module__ == "transformers.trainer")
    added = {name for cls in lineage if cls not in stock.__mro__ for name in vars(cls)}
    added |= {name for name, value in vars(trainer).items() if not origins.home(value).startswith("neuron_hf.")}
    patched = {
        name for cls in stock.__mro__ for name, value in vars(cls).items() if origins.first_foreign([(name, value)])
    }
    return {name for name in added | patched if callable(getattr(stock, name, None)) and not name.startswith("__")}


def tp_size(trainer: Trainer) -> int:
    from neuron_hf.model import shards  # it loads FSDP, and adapters import this module early

    return shards.tp_size(core(trainer.model))


def reference(trainer: Trainer) -> PreTrainedModel | None:
    return getattr(trainer, "ref_model", None)


def counterpart(trainer: Trainer, model: nn.Module) -> PreTrainedModel | None:
    """The reference of the trained model, and the reverse."""
    if (other := reference(trainer)) is None:
        return None
    return {core(trainer.model): other, core(other): trainer.model}.get(core(model))


def teachers(trainer: Trainer) -> list[PreTrainedModel]:
    if hasattr(trainer, "teacher_models"):
        return list(trainer.teacher_models.values())
    return [trainer.teacher_model] if getattr(trainer, "teacher_model", None) is not None else []


def reward_models(trainer: Trainer) -> list[PreTrainedModel]:
    return [function for function in getattr(trainer, "reward_funcs", ()) if isinstance(function, nn.Module)]


def language_models(trainer: Trainer) -> list[PreTrainedModel]:
    """All that score the trainer's own batches, the trained one first."""
    return [model for model in (trainer.model, reference(trainer), *teachers(trainer)) if model is not None]


def held_models(trainer: Trainer) -> list[nn.Module]:
    """Every model among the trainer's attributes, each in its outermost wrapper but for DDP's and compile's."""
    held = [trainer.model]
    for name, value in vars(trainer).items():
        values = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        held += [each for each in values if isinstance(each, nn.Module) and name != "model_wrapped"]
    inner = {part for model in held for part in model.modules() if part is not model}
    return [model for model in dict.fromkeys(held) if model is trainer.model or model not in inner]


def drop_compile_wrappers(trainer: Trainer) -> None:
    for name in ("ref_model", "teacher_model"):
        if vars(trainer).get(name) is not None:
            setattr(trainer, name, uncompiled(getattr(trainer, name)))
    for name, teacher in getattr(trainer, "teacher_models", {}).items():
        trainer.teacher_models[name] = uncompiled(teacher)
    for index, function in enumerate(getattr(trainer, "reward_funcs", ())):
        trainer.reward_funcs[index] = uncompiled(function)
