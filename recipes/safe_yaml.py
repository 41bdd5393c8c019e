"""Read YAML that anyone may have written.

PyYAML parses, and the values are built here from its events: so a limit applies before the work that it bounds, and an
unquoted word keeps its spelling until its key says what it is. YAML's own rules make `no` false and `2e-5` text.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from neuron_hf.errors import UsageError
from neuron_hf.recipes.spelling import quote

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000
MAX_CHARACTERS = 1024 * 1024
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # only the one in C takes a tab after a colon
NULLS = frozenset({"", "~", "null", "Null", "NULL", "None"})
NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)


class Plain(str):
    """A scalar that had no quotes."""


class Entry(NamedTuple):
    key: str
    value: Any
    where: str


def number(text: str) -> int | float | None:
    if len(text) > 100 or not NUMBER.fullmatch(text):
        return None
    return float(text) if set(text) & set(".eE") else int(text)


def infer(value: Any) -> Any:
    """Give plain scalars the type that they look like, for places where nothing declares one."""
    if isinstance(value, dict):
        return {str(key): infer(item) for key, item in value.items()}
    if isinstance(value, list):
        return [infer(item) for item in value]
    if not isinstance(value, Plain):
        return value
    if value in NULLS:
        return None
    if value.lower() in ("true", "false", "yes", "no", "on", "off"):
        return value.lower() in ("true", "yes", "on")
    return str(value) if (found := number(value)) is None else found


def read(path: Path) -> list[Entry]:
    """The top-level keys of a file, in order."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a recipe")
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None
    builder = _Builder(str(path))
    document = builder.build(text)
    if not isinstance(document, dict):
        raise UsageError(f"{path} must hold `key: value` lines")
    return [Entry(key, value, builder.places.get(key, str(path))) for key, value in document.items()]


def read_override(word: str) -> Entry:
    """`key=value`, or `--key=value`. Only a list, a mapping or a quoted value is YAML: all else stays as it is."""
    key, equals, text = word.partition("=")
    if not equals:
        raise UsageError(f"{quote(word)} is not of the form key=value")
    key, text = key.strip().lstrip("-").replace("-", "_"), text.strip()
    if len(text) > MAX_BYTES:
        raise UsageError(f"the value of {quote(key)} is larger than {MAX_BYTES // 1024} KiB")
    value = _Builder(f"the value of {quote(key)}").build(text) if text.startswith(tuple("[{'\"")) else Plain(text)
    return Entry(key, value, "command line")


class _Built(NamedTuple):
    value: Any
    values: int
    characters: int
    height: int


class _Builder:
    def __init__(self, source: str) -> None:
        self.source = source
        self.places: dict[str, str] = {}
        self.anchors: dict[str, _Built | None] = {}  # None while the anchored value is still open
        self.values = self.characters = 0

    def build(self, text: str) -> Any:
        self.events: Iterator[Any] = yaml.parse(text, LOADER)
        try:
            nodes = (event for event in self.events if isinstance(event, yaml.NodeEvent))
            first = next(nodes, None)
            document = None if first is None else self._node(first, 0).value
            for extra in nodes:
                if getattr(extra, "value", None) != "":
                    raise UsageError(f"{self._place(extra)}: a second document begins here; remove the `---`")
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except yaml.reader.ReaderError as error:
            line = text.partition(chr(error.character))[0].count("\n") + 1
            raise UsageError(f"{self.source}:{line}: a control character; save the file as UTF-8 text") from None
        except (ValueError, OverflowError) as error:  # an escape such as \UFFFFFFFF gets past the scanner's checks
            raise error if isinstance(error, UsageError) else UsageError(f"{self.source}: {error}") from None
        return document

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> UsageError:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and meets its own limit first
            return UsageError(f"{self.source}:{line}: nested deeper than {MAX_DEPTH} levels")
        lines = text.split("\n")
        written = "".join(lines[line - 1 : line])
        began = error.context_mark.line + 1 if error.context_mark else line
        hint = f" ({error.context} from line {began})" if began != line else ""
        if "\t" in written:
            hint += "; use spaces, not tabs"
        elif ":\xa0" in text:
            hint += "; the file has a no-break space after a colon, where YAML needs a plain one"
        return UsageError(f"{self.source}:{line}: {error.problem} in {quote(written)}{hint}")

    def _place(self, event: Any) -> str:
        return f"{self.source}:{event.start_mark.line + 1}"

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self.values += values
        self.characters += characters
        if depth > MAX_DEPTH:
            raise UsageError(f"{self._place(event)}: nested deeper than {MAX_DEPTH} levels")
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            raise UsageError(f"{self._place(event)}: more than {limits}, with aliases written out")

    def _node(self, event: Any, depth: int) -> _Built:
        if isinstance(event, yaml.AliasEvent):
            built = self.anchors.get(str(event.anchor))
            if built is None:
                fault = "contains itself" if event.anchor in self.anchors else "has no anchor; quote it if it is text"
                raise UsageError(f"{self._place(event)}: the alias {quote(event.anchor)} {fault}")
            self._count(event, built.values, built.characters, depth + built.height)
            return built
        if event.tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", event.tag):
            raise UsageError(f"{self._place(event)}: the tag {quote(event.tag)} is not allowed; write a plain value")
        values, characters = self.values, self.characters
        self._count(event, 1, len(getattr(event, "value", "")), depth)
        self.anchors[event.anchor] = None
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.style or (event.tag or "").endswith(":str")
            value, height = event.value if quoted else Plain(event.value), 0
        else:
            children = []
            while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
                children.append((self._place(child), self._node(child, depth + 1)))
            height = 1 + max((built.height for _, built in children), default=0)
            items = [(place, built.value) for place, built in children]
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            value = self._mapping(items, depth) if is_mapping else [item for _, item in items]
        built = self.anchors[event.anchor] = _Built(value, self.values - values, self.characters - characters, height)
        return built

    def _mapping(self, items: list[tuple[str, Any]], depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for (place, key), (_, value) in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key, str):
                raise UsageError(f"{place}: a key must be a word")
            if key == "<<":
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        raise UsageError(f"{place}: `<<` takes a mapping")
                    merged = other | merged
            elif key in own:
                raise UsageError(f"{place}: {quote(key)} is set twice; keep one")
            else:
                own[str(key)] = value
                if depth == 0:
                    self.places[key] = place
        return merged | own
