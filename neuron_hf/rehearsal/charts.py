"""The geometry of the page's plots. The template draws it, and escapes all text."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from neuron_hf.rehearsal import wording
from neuron_hf.rehearsal.report import Report, is_late

WIDTH, HEIGHT = 520, 160
LEFT, RIGHT, TOP, BOTTOM = 44, 510, 20, 136
MOST_BATCHES, MOST_LABELS = 48, 12


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    style: str
    hint: str


class Line(NamedTuple):
    x1: float
    y1: float
    x2: float
    y2: float
    style: str


class Label(NamedTuple):
    x: float
    y: float
    text: str
    anchor: str = "middle"
    style: str = ""


@dataclass
class Chart:
    title: str
    caption: str
    legend: dict[str, str]  # by style
    boxes: list[Box] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)

    def y_axis(self, highest: float) -> Callable[[float], float]:
        steps = (unit * 10**power for power in itertools.count() for unit in (1, 2, 5))
        step = next(step for step in steps if 4 * step >= highest)
        top = max(step, -(-highest // step) * step)

        def y(value: float) -> float:
            return BOTTOM - (BOTTOM - TOP) * value / top

        for tick in range(0, int(top) + 1, step):
            self.lines.append(Line(LEFT, y(tick), RIGHT, y(tick), "grid"))
            self.labels.append(Label(LEFT - 6, y(tick) + 4, f"{tick:,}", "end"))
        return y

    def column(self, y: Callable[[float], float], x: float, width: float, value: float, style: str, hint: str) -> None:
        height = max(BOTTOM - y(value), 3) if value else 0  # a single late compile must show
        self.boxes.append(Box(x - width / 2, BOTTOM - height, width, height, style, hint))


def all_of(report: Report) -> list[Chart]:
    padding = report["padding"] or {}
    charts = [_compiles(report)]
    charts += [_memory(report["memory"])] if report["memory"]["phases"] else []
    charts += [_lengths(padding)] if padding and padding["histogram"]["counts"] else []
    return charts + ([_batches(padding)] if padding.get("batches") else [])


def _places(count: int) -> tuple[Sequence[float], float]:
    pitch = (RIGHT - LEFT) / count
    return [LEFT + pitch * (index + 0.5) for index in range(count)], min(0.7 * pitch, 40)


def _compiles(report: Report) -> Chart:
    marks = report["timeline"]
    caption = "New programs in each step. The end is the last logging, evaluation and save."
    chart = Chart("Compiles over steps", caption, {"main": "at the start", "late": "late"})
    y, (places, width) = chart.y_axis(max(mark["programs"] for mark in marks)), _places(len(marks))
    every = -(-len(marks) // MOST_LABELS)
    for index, (x, mark) in enumerate(zip(places, marks, strict=True)):
        name, count = mark["name"], mark["programs"]
        style = "late" if count and is_late(name, report["job"]["steps"]) else "main"
        chart.column(y, x, width, count, style, f"{name}: {wording.counted(count, 'program')}")
        if index % every == 0:
            chart.labels += [Label(x, BOTTOM + 17, name), Label(x, y(count) - 7, f"{count:,}", style=f"value {style}")]
    return chart


def _memory(memory: dict[str, Any]) -> Chart:
    phases, capacity, left, right = memory["phases"], memory["capacity_bytes"], 134, RIGHT - 62
    legend = {part: name for part, name in wording.PARTS.items() if any(phase["parts"][part] for phase in phases)}
    caption = "The peak of each phase."
    if any(phase["projected"] for phase in phases):
        caption += " The largest shape's is projected: its warm-up, plus the optimizer's state."
    chart = Chart("Memory of a core", caption, legend)
    # The parts of a small model would be slivers beside a whole core.
    shows_capacity = memory["peak_bytes"] > capacity / 4
    scale = (right - left) / max(memory["peak_bytes"], capacity * shows_capacity)
    pitch = min(36, (BOTTOM + 16 - TOP) / len(phases))
    for row, phase in enumerate(phases):
        x, y = float(left), TOP + pitch * (row + 0.5)
        for part, name in legend.items():
            held = phase["parts"][part]
            chart.boxes.append(Box(x, y - 10, held * scale, 20, part, f"{name}: {wording.size(held)}"))
            x += held * scale
        chart.labels.append(Label(left - 8, y + 4, phase["name"], "end"))
        chart.labels.append(Label(RIGHT, y + 4, wording.size(phase["bytes"]), "end", "value"))
    if shows_capacity:
        x = left + capacity * scale
        chart.lines.append(Line(x, TOP - 4, x, TOP + pitch * len(phases), "limit"))
        chart.labels.append(Label(x, TOP - 8, f"a core: {wording.size(capacity)}", style="value"))
    else:
        share = memory["peak_bytes"] / capacity
        chart.caption += f" The longest bar is {f'{share:.0%}' if share >= 0.01 else 'under 1%'} of a core."
    return chart


def _lengths(padding: dict[str, Any]) -> Chart:
    histogram, rows = padding["histogram"], padding["row_lengths"]
    counts, width = histogram["counts"], histogram["width"]
    legend = {"main": histogram["of"]} | ({"plan": "planned row length"} if rows else {})
    chart = Chart("Lengths against the plan", "Tokens in a sequence. Attention pads each to a planned length.", legend)
    longest = max([len(counts) * width, *rows])
    y, scale = chart.y_axis(max(counts)), (RIGHT - 16 - LEFT) / longest
    for index, count in enumerate(counts):
        hint = f"{index * width + 1} to {(index + 1) * width} tokens: {count:,}"
        chart.column(y, LEFT + (index + 0.5) * width * scale, 0.86 * width * scale, count, "main", hint)
    chart.lines += [Line(LEFT + row * scale, TOP - 4, LEFT + row * scale, BOTTOM, "plan") for row in rows]
    shown: list[int] = []
    for tick in [*reversed(rows), 0, longest, longest // 2, longest // 4, 3 * longest // 4]:
        if all(abs(tick - other) * scale > 36 for other in shown):
            shown.append(tick)
            chart.labels.append(Label(LEFT + tick * scale, BOTTOM + 17, f"{tick:,}", style="value" * (tick in rows)))
    return chart


def _batches(padding: dict[str, Any]) -> Chart:
    batches, shapes = padding["batches"][:MOST_BATCHES], padding["shapes"]
    legend = {"main": "tokens", "spare": "padding"} | ({"plan": "planned shape"} if shapes else {})
    caption = "Token slots of each training batch, by step."
    caption += f" The plan: {'; '.join(shape['name'] for shape in shapes)}." if shapes else ""
    chart = Chart("Padding", caption, legend)
    y, (places, width) = chart.y_axis(max(one["slots"] for one in batches + shapes)), _places(len(batches))
    last_step, last_x = None, -100.0
    for x, batch in zip(places, batches, strict=True):
        hint = f"step {batch['step']}: {batch['tokens']:,} tokens in {batch['slots']:,} slots"
        chart.column(y, x, width, batch["slots"], "spare", hint)
        chart.column(y, x, width, batch["tokens"], "main", hint)
        if batch["step"] != last_step and x - last_x > 24:
            last_step, last_x = batch["step"], x
            chart.labels.append(Label(x, BOTTOM + 17, str(last_step)))
    chart.lines += [Line(LEFT, y(shape["slots"]), RIGHT, y(shape["slots"]), "plan") for shape in shapes]
    return chart
