"""What it means to match stock TRL on the CPU, and the comparison of one cell."""

import math
import re
from typing import NamedTuple

import numpy as np

from tests.matrix import record
from tests.support import processes, releases

# Times, and the device's own figures.
UNCOMPARED = re.compile(r"time|per_second|^neuron/")
FP32_LIMITS = {"metrics": 1e-4, "gradients": 1e-4, "weights": 1e-2, "predictions": 1e-3}
BF16_LIMIT = 2.0  # times stock's own error against the fp32 run


class Verdict(NamedTuple):
    layout: str
    errors: dict  # fp32: against stock; bf16: as a multiple of stock's own
    limits: dict
    ours: record.Record
    output: str
    worst_metric: str

    @property
    def matches(self):
        return all(error <= self.limits[name] for name, error in self.errors.items())


def at_most(limit, count):
    """A real device does not report every count."""
    return processes.ON_DEVICE if count is None else count <= limit


def metric_errors(ours, stock):
    """Absolute below 1, relative above."""
    errors = {}
    for index, (mine, theirs) in enumerate(zip(ours.logs, stock.logs, strict=True)):
        for name in mine.keys() | theirs.keys():
            if UNCOMPARED.search(name):
                continue
            a, b = mine[name], theirs[name]
            missing = [value is None or math.isnan(value) for value in (a, b)]
            error = (0.0 if all(missing) else math.inf) if any(missing) else abs(a - b) / max(1, abs(b))
            errors[f"{name} in log {index}: {a} against {b}"] = error
    return errors


def relative(ours, stock):
    assert np.linalg.norm(stock) > 0, "stock's run moved nothing, so the cell would compare nothing"
    return float(np.linalg.norm(ours - stock) / np.linalg.norm(stock))


def errors_against(ours, stock):
    errors = {
        "metrics": max(metric_errors(ours, stock).values()),
        "gradients": relative(ours.gradients, stock.gradients),
        "weights": relative(ours.change, stock.change),
    }
    if stock.predictions is not None:
        errors["predictions"] = relative(ours.predictions, stock.predictions)
    return errors


def loss_error(ours, exact):
    pairs = zip(ours.logs, exact.logs, strict=True)
    return math.hypot(*(mine[name] - theirs[name] for mine, theirs in pairs for name in mine if name.endswith("loss")))


def judge(cell):
    release = releases.env(cell.trl_release) if cell.trl_release else {}
    ours, output = processes.call(processes.NEURON | release, record.run_named, cell.name)
    # TRL 1.15 cannot run without Triton, and computes what the release before it does.
    oracle = processes.CPU | (releases.env("1.14.2") if cell.trl_release else {})
    stock = processes.call(oracle, record.run_named, cell.name).value
    assert (ours.device, stock.device) == ("neuron", "cpu")
    assert "takes the fixed path" in output, output
    if cell.config.get("precompute_ref_log_probs"):
        # The first step's margins are zero but for rounding, which depends on a sequence's place in its row.
        for run in (ours, stock):
            run.logs[0].pop("rewards/accuracies", None)
    layout = "rows" if "in training use the row layout" in output else "packed"
    by_metric = metric_errors(ours, stock)
    worst = max(by_metric, key=by_metric.get)
    if not cell.config.get("bf16"):
        return Verdict(layout, errors_against(ours, stock), FP32_LIMITS, ours, output, worst)

    in_fp32 = {"config": cell.config | {"bf16": False}, "weights": "float32"}
    exact = processes.call(oracle, record.run_named, cell.name, **in_fp32).value
    mine, theirs = (errors_against(run, exact) | {"metrics": loss_error(run, exact)} for run in (ours, stock))
    # An on-policy RL loss has no error at all in bf16, so fp32's own rounding is the floor.
    ratios = {name: mine[name] / max(theirs[name], 1e-6) for name in mine}
    return Verdict(layout, ratios, dict.fromkeys(ratios, BF16_LIMIT), ours, output, worst)
