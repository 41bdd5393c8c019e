"""Trains every model type of the installed Transformers that can be built tiny, and writes docs/models.md."""

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks import pages
from tests.census.survey import HEADS, Entry, model_types, survey


def summary(entries):
    rows = []
    for head, title in HEADS.items():
        own = [entry for entry in entries if entry.head == head]
        trained = [entry for entry in own if entry.outcome != "not built"]
        right = [entry for entry in trained if entry.outcome == "matches"]
        attending = [entry for entry in trained if entry.only_attention]
        packed = [sum(x.layout == layout and x in right for x in attending) for layout in ("packed", "packed blocks")]
        steady = sum(not entry.late for entry in right)
        surveyed = f"{len(own)} of {len(model_types(head))}"
        rows.append([title, surveyed, len(trained), len(right), steady, len(attending), *packed])
    header = ["Kind", "Surveyed", "Stock trains", "Match", "Match, none late", "Only attention"]
    header += ["Of those, packed", "Of those, packed blocks"]
    return pages.table(header, rows)


def page(entries):
    rows = [
        [f"`{x.model_type}`", HEADS[x.head], x.layout, x.programs or "", x.late if x.programs else "", _remark(x)]
        for x in entries
        if x.outcome != "not built"
    ]
    left_out = ", ".join(dict.fromkeys(f"`{x.model_type}`" for x in entries if x.outcome == "not built"))
    table = pages.table(["Type", "Kind", "Layout", "Programs", "Late", "Why"], rows)
    origin = f"On the emulator, with torch {version('torch')} and Transformers {version('transformers')}."
    return "\n\n".join([origin, summary(entries), table, f"Stock does not train a tiny form of these: {left_out}."])


def _remark(entry):
    reason = entry.reason.replace("|", "/")
    return reason if entry.outcome == "matches" else f"**{entry.outcome}**: {reason}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.census", description=__doc__)
    parser.add_argument("types", nargs="*", help="only these, even if --results holds them")
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--results", type=Path, help="a file that keeps the entries, so that a census can go on")
    parser.add_argument("--write", action="store_true", help="write the table into docs/models.md")
    args = parser.parse_args()
    lines = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    entries = {entry[:2]: entry for entry in (Entry(*json.loads(line)) for line in lines)}
    everything = [(head, name) for head in args.heads for name in model_types(head)]
    wanted = [key for key in everything if (key[1] in args.types if args.types else key not in entries)]
    with ProcessPoolExecutor(args.jobs) as pool:
        for entry in pool.map(survey, *zip(*wanted, strict=True)) if wanted else ():
            entries[entry[:2]] = entry
            print(*entry[:7], sep="  ", flush=True)
            if args.results:
                with args.results.open("a") as results:
                    print(json.dumps(entry), file=results)
    found = [entries[key] for key in everything if key in entries]
    print(summary(found))
    if args.write:
        pages.replace_section("models.md", "census", page(found))
    sys.exit(any(entry.outcome == "differs" for entry in found))


if __name__ == "__main__":
    main()
