"""The one command to run after a rehearsal."""

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from neuron_hf.recipes import catalog
from neuron_hf.recipes.layout import Hardware
from neuron_hf.recipes.spelling import HIDDEN
from neuron_hf.rehearsal import wording
from neuron_hf.rehearsal.jobs import Job
from neuron_hf.rehearsal.jobs.redaction import Redactor
from neuron_hf.rehearsal.schema import Report

if TYPE_CHECKING:
    from neuron_hf.rehearsal.sizing import Sizing

_PLAIN = re.compile(r"true|false|no|null|all|steps|epoch|b?float\d\d|\d{0,7}(\.\d{1,7})?(e-?\d)?", re.IGNORECASE)
_NAMING = re.compile(r"(--)?(hardware(\.\w+)?|model|task|model_name_or_path|dataset_name)=[\w./\[\], -]+")
# The settings under which a bare model is sized, said as overrides of a shipped recipe.
_FOR_A_MODEL = ("hardware=1-core", "per_device_train_batch_size=1", "gradient_accumulation_steps=1")


def after_rehearsal(job: Job, report: Report, config: Path | None) -> str:
    words, ranks = _words(job), report["job"]["ranks"]
    layout = [f"--config={config}"] if config else []
    if wording.verdict(report)[0]:
        return _said("on Trainium", ["run", *layout, *[f"--cores={ranks}"] * job.is_script, *words])
    again = [*layout, *[f"--ranks={ranks}"] * (job.is_script and ranks > 1), *words]
    if not report["memory"]["fits"]:
        return _said("to find a layout or a length that fits", ["rehearse", "--shapes-only", *again])
    return _said("after the fix", ["rehearse", *again])


def after_sizing(job: Job, sized: "Sizing", prices: Sequence[str]) -> str:
    again = ["rehearse", "--shapes-only", *(f"--price={price}" for price in prices), *_words(job)]
    if not sized.fits:
        if better := sized.suggestion or sized.quantized or sized.shorter:
            return _said("for its time and cost", [*again, *better.overrides])
        return _said("with other settings or a smaller model", again)
    target, *overrides = (word for word in _words(job) if not word.lstrip("-").startswith("sizing."))
    if catalog.is_recipe(target):
        return _said("on Trainium", ["run", target, *overrides])
    if not any(word.lstrip("-").startswith("dataset") for word in overrides):
        return _said("with your data", [*again, "dataset_name=YOUR_DATA"])
    return _said("on Trainium", ["run", "qwen3-0.6b-sft", f"model_name_or_path={target}", *_FOR_A_MODEL, *overrides])


def after_sizing_a_script(job: Job, sized: "Sizing", place: Hardware, given: argparse.Namespace) -> str:
    config = [f"--config={given.config}"] if given.config else []
    if sized.fits:
        when = "on Trainium" + ", once the script and its Accelerate config have those settings" * bool(given.set)
        return _said(when, ["run", *config, f"--cores={place.cores_per_node}", *_words(job)])
    better = sized.suggestion or sized.quantized or sized.shorter
    options = [f"--{name}={value}" for name in ("ranks", "instance") if (value := getattr(given, name))]
    options += [f"--price={price}" for price in given.price]
    settings = [*_words(Job("", tuple(given.set)))[1:], *(better.overrides if better else ())]
    again = ["rehearse", "--shapes-only", *config, *options, *(f"--set={word}" for word in settings), *_words(job)]
    return _said("for its time and cost" if better else "with other settings or a smaller model", again)


def _words(job: Job) -> list[str]:
    """A terminal's output gets passed around, so a value is repeated only if it cannot be a secret."""
    pairs = zip(job.arguments, Redactor(job).arguments, strict=True)
    return [job.target, *(word if _is_harmless(word) else hidden for word, hidden in pairs)]


def _is_harmless(word: str) -> bool:
    value = word.partition("=")[2] if "=" in word else word
    is_plain = _PLAIN.fullmatch(value) or _NAMING.fullmatch(word) or os.path.exists(value)
    return bool(is_plain) and not word.lstrip("-").startswith("env")


def _said(when: str, words: Sequence[str]) -> str:
    fill = f", with your values for {HIDDEN}" if any(HIDDEN in word for word in words) else ""
    return f"\nNext, {when}{fill}:\n  neuron-hf {shlex.join(words)}"
