"""Reward functions of the shipped recipes. TRL's `accuracy_reward` would need `math_verify` and LaTeX answers."""

import re
from decimal import Decimal
from typing import Any

# A minus sign counts unless it follows a digit or a word, as in "10-3".
NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?", re.ASCII)


def last_number(completions: list, answer: list, **_: Any) -> list[float | None]:
    """1 where a completion's last number is the last number of `answer`, as in GSM8K's "#### 72", and else 0."""
    texts = [reply if isinstance(reply, str) else reply[-1].get("content") or "" for reply in completions]
    pairs = [(_last(text), _last(str(wanted))) for text, wanted in zip(texts, answer, strict=True)]
    return [None if wanted is None else float(given == wanted) for given, wanted in pairs]


def _last(text: str) -> Decimal | None:
    found = NUMBER.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None
