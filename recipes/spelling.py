"""Errors that name the word a user probably meant."""

import difflib
from collections.abc import Iterable

from neuron_hf.errors import UsageError

LONGEST_QUOTE = 60


def quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= LONGEST_QUOTE else f"{text[:LONGEST_QUOTE]}..."


def unknown(where: str, kind: str, word: str, known: Iterable[str]) -> UsageError:
    nearest = difflib.get_close_matches(word[:LONGEST_QUOTE].lower(), list(known), n=1, cutoff=0)
    hint = f"; the nearest is {nearest[0]!r}" if nearest else ""
    return UsageError(f"{where}: unknown {kind} {quote(word)}{hint}")
