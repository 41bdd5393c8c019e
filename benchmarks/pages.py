"""Measured figures reach the docs only through here, between `<!-- name -->` and `<!-- /name -->`."""

import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def replace_section(page: str, name: str, text: str) -> None:
    before, opening, rest = (DOCS / page).read_text().partition(f"<!-- {name} -->")
    _, closing, after = rest.partition(f"<!-- /{name} -->")
    if not closing:
        raise LookupError(f"docs/{page} has no section between <!-- {name} --> and <!-- /{name} -->")
    (DOCS / page).write_text(f"{before}{opening}\n{text}\n{closing}{after}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def processor() -> str:
    described = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", described.read_text()) if described.exists() else None
    return found[1] if found else platform.machine()
