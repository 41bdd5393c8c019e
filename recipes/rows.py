"""Read the rows of a local data file, each with its place, so that a fault can name its file and line."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from neuron_hf.errors import UsageError
from neuron_hf.recipes.spelling import quote

Row = tuple[str, Any]  # "file:line", and what stands there
# Each suffix, and the builder of `datasets` for it.
FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
DELIMITERS = ",;\t|"
_BLANKS = re.compile(r"\s*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_LONE_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read(path: Path) -> Iterator[Row]:
    """Parquet has a schema and no lines, and goes to `datasets` directly."""
    try:
        with _open(path) as file:
            lines = _lines(path, file)
            yield from _csv(path, lines) if format_of(path) == "csv" else _json(path, lines)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _open(path: Path) -> TextIO:
    raw: Any = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    encoding = "utf-16" if raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    # Line ends become "\n" inside CSV cells too, so a file saved on Windows gives the same tokens.
    return io.TextIOWrapper(raw, encoding, errors="surrogateescape")


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(file, 1):
        if "\0" in line or _UNDECODED.search(line):
            raise UsageError(f"{path}:{number}: this is not UTF-8 text; save the file as UTF-8")
        yield line.removeprefix("\ufeff")  # files that were joined keep their marks


def _json(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    """A line that is a whole value begins JSON Lines. Anything else begins a list, or objects over many lines."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    first = next(numbered, None)
    if first is None:
        return
    if first[1].lstrip().startswith("[") or first[1].strip() == "{" or path.suffix.lower() == ".json":
        yield from _document(path, "\n" * (first[0] - 1) + first[1] + "".join(lines))
        return
    for number, line in itertools.chain([first], numbered):
        text = line.strip()
        value, end = _value(path, text, 0, number)
        if end < len(text):
            raise UsageError(f"{path}:{number}: {quote(text[end:])} follows the row; write one object a line")
        yield f"{path}:{number}", value


def _document(path: Path, text: str) -> Iterator[Row]:
    def skip(position: int) -> int:
        return _BLANKS.match(text, position).end()  # type: ignore[union-attr]

    position, line, counted = skip(0), 1, 0
    in_list = text.startswith("[", position)
    position = skip(position + in_list)
    while position < len(text) and not (in_list and text[position] == "]"):
        line, counted = line + text.count("\n", counted, position), position
        value, end = _value(path, text, position, 1)
        yield f"{path}:{line}", value
        position = skip(end)
        if in_list and text.startswith(",", position):
            position = skip(position + 1)
        elif in_list:
            break
    if in_list and text[position:].strip() != "]":
        line += text.count("\n", counted, position)
        raise UsageError(f"{path}:{line}: expected `,` or the list's final `]`; is the file cut short?")


def _value(path: Path, text: str, position: int, first_line: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, position)
        if _LONE_SURROGATE.search(text, position, end):
            json.dumps(value, ensure_ascii=False).encode()
        return value, end
    except json.JSONDecodeError as error:
        line, fault = error.lineno, f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError) as error:
        causes = {UnicodeEncodeError: "an escape for half a character", RecursionError: "nested too deeply"}
        line, fault = text.count("\n", 0, position) + 1, causes.get(type(error), str(error))  # type: ignore[arg-type]
    raise UsageError(f"{path}:{first_line + line - 1}: not valid JSON: {fault}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise ValueError(f"{quote(next(a for a, b in itertools.pairwise(keys) if a == b))} is set twice")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _csv(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    """Every cell is text: `007`, `NA` and `1.10` are what a model should see."""
    csv.field_size_limit(2**31 - 1)
    skipped = 0
    for first in lines:
        if first.strip().strip(DELIMITERS) and not re.fullmatch(r"sep=.\n", first):
            break
        skipped += 1
    else:
        return
    delimiter = max(DELIMITERS, key=re.sub(r'"[^"]*"', "", first).count)
    spaced = f"{delimiter} " in first  # if the header has none, a cell's leading space is part of its text
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    place, header = f"{path}:{skipped + 1}", list[str]()
    try:
        for cells in reader:
            if not header:
                header = [cell.strip() for cell in cells]
                while len(header) > 1 and not header[-1]:
                    header.pop()
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise UsageError(f"{place}: the column {quote(repeated[0])} is named twice")
            elif any(cell.strip() for cell in cells):
                if any(cells[len(header) :]) or len(cells) < len(header):
                    fix = f"quote text that holds {delimiter!r}, and begin the file with its header"
                    raise UsageError(f"{place}: {len(cells)} cells under a header of {len(header)}; {fix}")
                yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            place = f"{path}:{skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise UsageError(f"{place}: not valid CSV: {error}; double each quote inside a quoted cell") from None
