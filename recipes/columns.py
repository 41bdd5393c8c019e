"""Map a row's columns to TRL's, and check that the trainer can use the row."""

import re
from collections.abc import Iterator
from typing import Any

from neuron_hf.errors import UsageError
from neuron_hf.recipes.spelling import quote

# Only a name in braces is a placeholder, so `\boxed{}` is text. `{{name}}` gives `{name}`.
PLACEHOLDER = re.compile(r"\{(\{[^\W\d][\w -]*\})\}|\{([^\W\d][\w -]*)\}")
CHAT_OR_TEXT = ("prompt", "completion", "chosen", "rejected")
CHATS = ("messages", "conversations")


def sources(columns: dict[str, Any]) -> set[str]:
    """The columns that a mapping reads."""
    renamed = {template for template in columns.values() if _is_name(template)}
    return renamed | {name for text in _texts(columns) for _, name in PLACEHOLDER.findall(text) if name}


def apply(place: str, row: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    for name in sorted(sources(columns)):
        if row.get(name) is None:
            raise UsageError(f"{place}: {quote(name)} is missing; fill it in or remove the row")
    return {name: row[form] if _is_name(form) else _fill(form, row) for name, form in columns.items()}


def _is_name(template: Any) -> bool:
    return isinstance(template, str) and not PLACEHOLDER.search(template)


def _texts(template: Any) -> Iterator[str]:
    if isinstance(template, str):
        yield template
    else:
        for item in template.values() if isinstance(template, dict) else template:
            yield from _texts(item)


def _fill(template: Any, row: dict[str, Any]) -> Any:
    if isinstance(template, dict):
        return {key: _fill(item, row) for key, item in template.items()}
    if isinstance(template, list):
        return [_fill(item, row) for item in template]
    return PLACEHOLDER.sub(lambda match: match[1] or str(row[match[2]]), template)


class Checker:
    """Checks the rows of one dataset. The first row settles which of TRL's formats it has."""

    def __init__(self, trainer: str, text_field: str, columns: dict[str, Any] | None) -> None:
        self.formats = {
            "sft": [["input_ids"], ["prompt", "completion"], ["messages"], ["conversations"], [text_field]],
            "dpo": [["chosen", "rejected"]],
            "grpo": [["prompt"]],
        }[trainer]
        self.trainer, self.columns = trainer, columns
        self.sources = sorted(sources(columns or {}))
        self.kinds: dict[str, type] = {}
        self.absent: list[str] = []

    def settle(self, place: str, names: list[str]) -> None:
        """Data that is already in the mapping's form, and lacks what the mapping reads, is taken as it is."""
        if self.columns and not set(self.sources) <= set(names) and set(self.columns) <= set(names):
            self.columns = None
        if self.columns and (absent := [name for name in self.sources if name not in names]):
            fix = "change `dataset_columns`, or set it to null"
            raise UsageError(f"{place}: no column {quote(absent[0])} among {quote(names)}; {fix}")
        names = list(self.columns or names)
        if not any(set(form) <= set(names) for form in self.formats):
            forms = ", or ".join(" and ".join(form) for form in self.formats)
            fix = "map them with `dataset_columns`"
            raise UsageError(f"{place}: {self.trainer} needs the columns {forms}, and found {quote(names)}; {fix}")

    def check(self, place: str, row: Any) -> None:
        if not isinstance(row, dict):
            raise UsageError(f"{place}: a row must be an object of named columns, not {quote(row)}")
        if not self.kinds:
            self.settle(place, list(row))
        if self.columns:
            if empty := [name for name in self.sources if row.get(name) == ""]:
                raise UsageError(f"{place}: {quote(empty[0])} is empty; fill it in or remove the row")
            row = apply(place, row, self.columns)
        if not self.kinds:
            form = next(form for form in self.formats if set(form) <= set(row))
            form = [*form, "prompt"] if self.trainer == "dpo" and "prompt" in row else form
            self.kinds = {name: _kind(name, row[name]) for name in form}
            self.absent = [name for name in (*CHAT_OR_TEXT, *CHATS) if name not in row]
        if late := [name for name in self.absent if name in row]:  # TRL would take it for the dataset's format
            raise UsageError(f"{place}: {quote(late[0])} is not in the first row; give all rows one format")
        for name, kind in self.kinds.items():
            if fault := _fault(name, row.get(name), kind):
                raise UsageError(f"{place}: {quote(name)} {fault}")
        if len(set(self.kinds.values())) > 1 and self.trainer == "sft":
            raise UsageError(f"{place}: `prompt` and `completion` must both be text, or both lists of messages")


def _kind(name: str, value: Any) -> type:
    return list if name in (*CHATS, "input_ids") or (name in CHAT_OR_TEXT and isinstance(value, list)) else str


def _fault(name: str, value: Any, kind: type) -> str | None:
    if value is None or value == "" or value == []:
        return "is missing or empty; fill it in or remove the row"
    if not isinstance(value, kind):
        wanted = "text" if kind is str else "a list" if name == "input_ids" else "a list of messages"
        return f"must be {wanted} in every row, not {quote(value)}"
    if not isinstance(value, list):
        return None
    if name == "input_ids":
        return None if all(isinstance(token, int) for token in value) else "must hold whole numbers"
    for number, message in enumerate(value, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role", message.get("from")), str):
            return f"has no `role` in message {number}: {quote(message)}"
        if not isinstance(message.get("content", message.get("value")), str | list) and not message.get("tool_calls"):
            return f"has no `content` in message {number}: {quote(message)}"
    return None
