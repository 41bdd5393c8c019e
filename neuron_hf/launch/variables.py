"""Which of this shell's variables a job gets, and which of them must never be written down."""

import os
import re
from collections.abc import Mapping, Sequence

from neuron_hf.errors import UsageError

_NEURON = re.compile(r"(NEURON|TORCH_NEURONX|NKI|FI|CCOM)_\w+|COLLECTIVE_BUCKETSIZE_IN_MB", re.ASCII)
_CREDENTIAL = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)(_|$)")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{34}\b")
_SHORTEST_CREDENTIAL = 8  # a shorter value would be found in any command by chance


def collect(requested: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The settings, which a job's file may hold, and the secrets. All that `--env` names count as secrets."""
    for name in requested:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):  # it may hold a value, so it is not repeated
            raise UsageError("--env takes a variable's name alone. Export it first, so that `ps` never shows a value.")
        if name not in os.environ:
            raise UsageError("--env names a variable that is not set. Export it first, and give its name with no $.")
    neuron = {name: value for name, value in sorted(os.environ.items()) if _NEURON.fullmatch(name)}
    names = {*requested, *filter(_CREDENTIAL.search, neuron), *(["HF_TOKEN"] if os.environ.get("HF_TOKEN") else [])}
    secrets = {name: os.environ[name] for name in sorted(names)}
    secrets |= {name: value for name, value in neuron.items() if _leaked([value], secrets)}
    return {name: value for name, value in neuron.items() if name not in secrets}, secrets


def refuse_leaks(texts: list[str], secrets: Mapping[str, str], place: str) -> None:
    if name := _leaked(texts, secrets):
        raise UsageError(
            f"The value of {name} is in {place}, where others could read it. Remove it: the job gets the variable."
        )
    if any(_HUB_TOKEN.search(text) for text in texts):
        raise UsageError(f"A Hub token is in {place}, where others could read it. Export it as HF_TOKEN instead.")


def hide(text: str, secrets: Mapping[str, str]) -> str:
    for name, value in secrets.items():
        if len(value.strip()) >= _SHORTEST_CREDENTIAL:
            text = text.replace(value.strip(), f"<{name}>")
    return text


def _leaked(texts: list[str], secrets: Mapping[str, str]) -> str | None:
    credentials = {name: value for name, value in secrets.items() if _CREDENTIAL.search(name)}
    for name, value in credentials.items():
        if any(hide(text, {name: value}) != text for text in texts):
            return name
    return None
