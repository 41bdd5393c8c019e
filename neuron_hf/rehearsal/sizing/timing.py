"""The time of a job that has run on shapes alone. Nothing was computed, so its arithmetic comes from its sizes."""

import math
from typing import Any, NamedTuple

from neuron_hf.recipes.layout import Hardware
from neuron_hf.rehearsal import estimates
from neuron_hf.rehearsal.schema import Range, Survey
from neuron_hf.shapes import cost_model
from neuron_hf.shapes.cost_model import Work

_BYTES = 2  # of a weight or a cached value, as it is read
_OPTIMIZER_BYTES = 28  # AdamW reads a weight, its gradient and two moments, and writes three of them


class Load(NamedTuple):
    """What one replica does for a row of data, whatever that row's length."""

    work: Work  # a core's share, under tensor and context parallelism
    head_weights: int
    trained_weights: int
    cached_values: float  # of a token, in that share of all layers
    forwards: float  # that a row costs in all, the backward pass included
    sequences: int  # of a row
    length: int  # of the longest sequence, or of the longest prompt
    completion: int  # tokens that are generated here for a row
    scored_completion: int
    generated_rows: int  # at a time
    group: float  # rows of a batch that one row of data makes
    compile_seconds: Range


def run_of(
    load: Load,
    place: Hardware,
    settings: dict[str, int],
    arguments: dict[str, Any],
    rows: int | None,
    data: Survey | None,
    peak_bytes: int,
) -> estimates.Run:
    batch, batches = settings["per_device_train_batch_size"], settings["gradient_accumulation_steps"]
    tokens, context = (data["tokens_a_row"], data["context"]) if data else (load.length * load.sequences, load.length)
    count: float | None = rows
    if arguments.get("packing"):
        count, tokens = rows * tokens / load.length if rows and data else None, load.length
        context = load.length if arguments.get("packing_strategy") == "wrapped" else min(context, load.length)
    elif rows and data and data["effect"] == "dropped" and data["share_over"] < 1:
        count, tokens = rows * (1 - data["share_over"]), tokens / (1 - data["share_over"])
    steps: float | None = arguments.get("max_steps", -1)
    if by_epochs := steps is None or steps <= 0:
        an_epoch = count and math.ceil(count * load.group / (batch * batches * place.data_ranks))
        steps = an_epoch and an_epoch * arguments.get("num_train_epochs", 3)
    times = {
        name: _step_seconds(chip, load, place, batch, batches, tokens, context)
        for name, chip in cost_model.CHIPS.items()
    }
    return estimates.Run(place.instance, place.cores, steps, by_epochs, times, load.compile_seconds, peak_bytes)


def _step_seconds(
    chip: cost_model.Chip, load: Load, place: Hardware, batch: int, batches: int, tokens: float, context: float
) -> Range:
    work, times = load.work, cost_model.CALIBRATED
    launches = math.ceil(work.layers / work.most_layers_a_program) + 1
    weight_bytes = _BYTES * (work.weights * place.cp + load.head_weights / place.tp)

    def seconds(moved: float, graphs: float, flops: float = 0, times: cost_model.Times = times) -> cost_model.Range:
        counts = {"launches": graphs, "graph_launches": graphs, "syncs": 0, "fp32_flops": 0}
        return cost_model.step_seconds(chip, bf16_flops=flops, moved_bytes=moved, times=times, **counts)

    scored = batch * batches * (tokens + load.scored_completion)
    forward = work.forward_flops(scored, scored * (context + load.scored_completion))
    forward += 2 * load.head_weights * scored / (place.tp * place.cp)
    # The planner's rate for a compiled layer allows for the traffic of its activations.
    in_layers = times._replace(share_of_peak=times.layer_flops_a_second / cost_model.CHIPS["trn2"].bf16_flops)
    passes = batches * load.forwards
    updated = _OPTIMIZER_BYTES * load.trained_weights / (place.dp_shard * place.cp * place.tp)
    parts = [
        seconds(0, passes * launches, load.forwards * forward, in_layers),
        seconds(passes * weight_bytes + updated, 0),
    ]
    if load.completion:
        decodes = load.completion * batch * batches / load.generated_rows
        cached = _BYTES * load.cached_values * load.generated_rows * (context + load.completion / 2)
        parts.append(seconds(decodes * (weight_bytes + cached), decodes * launches))
    return sum(part.low for part in parts), sum(part.high for part in parts)
