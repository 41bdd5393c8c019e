"""A few log-probs by which to tell whether the server runs the trainer's policy.

The server gives its likeliest next token after each of several prefixes of one fixed row. That needs no
`prompt_logprobs`, which vllm-neuron lacks; it does not depend on --logprobs-mode; and the trainer scores it in one row.
"""

import math
import random
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from neuron_hf.vllm.connection import Connection, Refused, ServerError

LENGTH = 64
POSITIONS = range(1, LENGTH, 2)  # the last token of each prefix
COMMON_TOKENS = 2000  # tokenizers number the frequent tokens first
# On the median gap, in nats. The median, because rounding can switch the experts of a position or two.
TOLERANCE = 0.25
FP32_TOLERANCE = 0.01


class Reading(NamedTuple):
    tokens: list[int]
    log_probs: list[float]


def make_row(vocabulary: int, special: Collection[int]) -> list[int]:
    """Nonsense, on purpose: where the next token is obvious, every model gives it a log-prob near 0."""
    plain = [token for token in range(min(vocabulary, COMMON_TOKENS)) if token not in special]
    return random.Random(0).choices(plain, k=LENGTH)


def read(connection: Connection, model: str, row: list[int], version: str = "") -> Reading:
    request = {
        "model": model,
        "prompt": [row[: position + 1] for position in POSITIONS],
        "max_tokens": 1,
        "logprobs": 0,
        "return_token_ids": True,
        "ignore_eos": True,
        # Spelt out, or the model's generation_config.json would fill them in.
        "temperature": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
    } | ({"cache_salt": version} if version else {})  # no prefix that other weights computed is used
    needs = (
        f"The check of its weights needs log-probs and a --max-model-len above {LENGTH}. On vllm-neuron, give it "
        '--max-logprobs 1 or more, and "on_device_sampling_config": null.'
    )
    try:
        choices = connection.ask("/v1/completions", request)["choices"]
    except Refused as refusal:
        raise Refused(f"{refusal}\n{needs}", refusal.status) from refusal
    values = [(choice.get("logprobs") or {}).get("token_logprobs") or [] for choice in choices]
    if len(values) != len(POSITIONS) or not all(values):
        raise ServerError(f"The vLLM server returned no log-probs. {needs}")
    log_probs = [math.nan if first is None else first for first, *_ in values]
    return Reading([choice["token_ids"][0] for choice in choices], log_probs)


def gap(served: Sequence[float], trained: Sequence[float]) -> float:
    return float(np.median(np.abs(np.subtract(served, trained))))


def compare(served: Sequence[float], trained: Sequence[float], tolerance: float) -> None:
    if not np.isfinite(trained).all():
        raise ServerError("The trained model's own log-probs are not finite: training has diverged.")
    if not (found := gap(served, trained)) <= tolerance:  # NaN fails too
        raise ServerError(
            f"The vLLM server does not run the trainer's policy: right after a sync, their log-probs differ by "
            f"{found:.3g} (the median of {len(served)}), and rounding explains {tolerance:g}. Check that it serves "
            "the same model and revision, unquantized, and restart it."
        )
