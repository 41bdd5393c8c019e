"""Map a row's columns to TRL's, and check that the trainer can use the row."""

import re
import unicodedata
from collections.abc import Iterator
from typing import TypeGuard

from neuron_hf.errors import UsageError
from neuron_hf.recipes.rows import Row, Value
from neuron_hf.recipes.spelling import quote

# Only a name in braces is a placeholder, so `\boxed{}` is text. `{{name}}` gives `{name}`.
PLACEHOLDER = re.compile(r"\{(\{[^\W\d][\w -]*\})\}|\{([^\W\d][\w -]*)\}")
CHAT_OR_TEXT = ("prompt", "completion", "chosen", "rejected")
CHATS = ("messages", "conversations")
ROLES = ("system", "developer", "user", "assistant", "tool")
FOR_CHAT_TEMPLATES = ("tools", "chat_template_kwargs")


def sources(columns: Row) -> set[str]:
    """The columns that a mapping reads."""
    renamed = {template for template in columns.values() if is_name(template)}
    return renamed | {name for text in _texts(columns) for _, name in PLACEHOLDER.findall(text) if name}


def apply(place: str, row: Row, columns: Row) -> Row:
    for name in sorted(sources(columns)):
        if row.get(name) is None:
            raise UsageError(f"{place}: {quote(name)} is missing; fill it in or remove the row")
    return {name: row[form] if is_name(form) else _fill(form, row) for name, form in columns.items()}


def is_name(template: Value) -> TypeGuard[str]:
    return isinstance(template, str) and not PLACEHOLDER.search(template)


def _texts(template: Value) -> Iterator[str]:
    if isinstance(template, str):
        yield template
    elif isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from _texts(item)


def _fill(template: Value, row: Row) -> Value:
    if isinstance(template, dict):
        return {key: _fill(item, row) for key, item in template.items()}
    if isinstance(template, list):
        return [_fill(item, row) for item in template]
    return PLACEHOLDER.sub(lambda match: match[1] or str(row[match[2]]), str(template))


class Checker:
    """Checks the rows of one dataset. The first row settles which of TRL's formats it has."""

    def __init__(self, trainer: str, text_field: str, columns: Row | None) -> None:
        self.formats = {
            "sft": [["input_ids"], ["prompt", "completion"], ["messages"], ["conversations"], [text_field]],
            "dpo": [["chosen", "rejected"]],
            "kto": [["prompt", "completion", "label"], ["chosen", "rejected"]],
            "reward": [["chosen", "rejected"]],
        }.get(trainer, [["prompt"]])
        self.trainer, self.columns = trainer, columns
        self.sources = sorted(sources(columns or {}))
        self.checked = {*self.sources, *CHAT_OR_TEXT, *CHATS, *(name for form in self.formats for name in form)}
        self.kinds: dict[str, type] = {}
        self.absent: list[str] = []

    def may_use(self, name: str) -> bool:
        """Whether a column can reach the model or a reward function."""
        if self.columns:
            return name in self.sources
        return self.formats == [["prompt"]] or name in self.checked or name in FOR_CHAT_TEMPLATES

    def settle(self, place: str, names: list[str]) -> None:
        """Data that is already in the mapping's form, and lacks what the mapping reads, is taken as it is."""
        if self.columns and not set(self.sources) <= set(names) and set(self.columns) <= set(names):
            self.columns = None
        if self.columns and (absent := [name for name in self.sources if name not in names]):
            fix = "change `dataset_columns`, or set it to null"
            raise UsageError(f"{place}: no column {quote(absent[0])} among {quote(names)}; {fix}")
        names = list(self.columns or names)
        # Beside a `text` column, or for DPO, TRL would pass over `Prompt` and train on the rest.
        for name in self._form([*names, *map(str.lower, names)]):
            if name not in names:
                written = next(other for other in names if other.lower() == name)
                fix = "rename it, or map it with `dataset_columns`"
                raise UsageError(f"{place}: TRL reads the column {quote(name)}, not {quote(written)}; {fix}")
        if not self._form(names):
            forms = ", or ".join(" and ".join(form) for form in self.formats)
            fix = "map them with `dataset_columns`"
            raise UsageError(f"{place}: {self.trainer} needs the columns {forms}, and found {quote(names)}; {fix}")

    def check(self, place: str, row: Row) -> None:
        if not self.kinds:
            self.settle(place, list(row))
        if self.columns:
            if empty := [name for name in self.sources if row.get(name) == ""]:
                raise UsageError(f"{place}: {quote(empty[0])} is empty; fill it in or remove the row")
            row = apply(place, row, self.columns)
        if not self.kinds:
            self.kinds = {name: _kind(name, row[name]) for name in self._form(list(row))}
            self.absent = [name for name in (*CHAT_OR_TEXT, *CHATS) if name not in row]
        if late := [name for name in self.absent if name in row]:  # TRL would take it for the dataset's format
            raise UsageError(f"{place}: {quote(late[0])} is not in the first row; give all rows one format")
        for name, kind in self.kinds.items():
            if fault := _fault(name, row.get(name), kind):
                raise UsageError(f"{place}: {quote(name)} {fault}")
        if len(set(self.kinds.values())) > 1 and self.trainer == "sft":
            raise UsageError(f"{place}: `prompt` and `completion` must both be text, or both lists of messages")

    def _form(self, names: list[str]) -> list[str]:
        """The columns that the trainer would read, of these."""
        form = next((form for form in self.formats if set(form) <= set(names)), [])
        return [*form, "prompt"] if "chosen" in form and "prompt" in names else form


def _kind(name: str, value: Value) -> type:
    if name == "label":
        return bool
    return list if name in (*CHATS, "input_ids") or (name in CHAT_OR_TEXT and isinstance(value, list)) else str


def _fault(name: str, value: Value, kind: type) -> str | None:
    if value is None or value == "" or value == []:
        return "is missing or empty; fill it in or remove the row"
    if kind is bool:  # the text "false" would count as true
        return None if value in (0, 1) else f"must be true or false, as JSON or Parquet hold them, not {quote(value)}"
    if not isinstance(value, kind):
        wanted = "text" if kind is str else "a list" if name == "input_ids" else "a list of messages"
        return f"must be {wanted} in every row, not {quote(value)}"
    if not isinstance(value, list):
        return None
    if name == "input_ids":
        return None if all(isinstance(token, int) for token in value) else "must hold whole numbers"
    for number, message in enumerate(value, 1):
        speaker = message.get("role", message.get("from")) if isinstance(message, dict) else None
        if not (isinstance(message, dict) and isinstance(speaker, str) and speaker):
            return f"has no `role` in message {number}: {quote(message)}"
        role = str(message.get("role"))
        # Many chat templates leave out a message whose role they do not know.
        if role not in ROLES and (meant := unicodedata.normalize("NFKC", role).lower().strip(" .:")) in ROLES:
            return f"has the role {quote(role)} in message {number}; write {quote(meant)}"
        if not isinstance(message.get("content", message.get("value")), str | list) and not message.get("tool_calls"):
            return f"has no `content` in message {number}: {quote(message)}"
    return None
