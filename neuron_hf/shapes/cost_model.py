"""A roofline model of time on Trainium. Nothing here was measured by us: every result is a range, and a model."""

import math
from typing import NamedTuple


class Range(NamedTuple):
    low: float
    high: float

    @property
    def middle(self) -> float:
        return math.sqrt(self.low * self.high)


class Chip(NamedTuple):
    """One logical core."""

    bf16_flops: float
    fp32_flops: float
    bytes_a_second: float


# Source: the Neuron SDK's architecture pages, divided by the four logical cores of a chip.
CHIPS = {"trn2": Chip(166.8e12, 45.25e12, 0.725e12), "trn3": Chip(167.8e12, 45.75e12, 1.225e12)}
# Assumed. TRL's Trainium guide reports 1.15 s for a compiled Qwen3-0.6B step of unstated size, which is at most a
# tenth of the peak; half of the peak is good for any accelerator.
SHARE_OF_PEAK = Range(0.05, 0.5)
# Assumed. AWS publishes no dispatch cost; a comment in torch-neuronx gives 249 microseconds for one fused copy.
LAUNCH_SECONDS = Range(20e-6, 250e-6)
# Assumed: a round trip to the host costs a few launches.
SYNC_SECONDS = Range(100e-6, 1e-3)
# Source: the sample report in torch-neuronx's statistics guide.
OP_COMPILE_SECONDS = Range(4.3, 5.5)
# Assumed. TRL's guide reports about 2 minutes for the first compiled step of that model's 28 layers, which bounds
# this from below; the high end makes one decoder layer, about 400 nodes in all, cost 2 minutes.
NODE_COMPILE_SECONDS = Range(0.01, 0.3)
# Source: torch-neuronx compiles on a pool of at least 4 workers. With a sync after every op, only one is busy.
COMPILE_WORKERS = Range(1, 4)
# Source: TRL's guide, about a minute for each new batch shape.
SHAPE_COMPILE_SECONDS = 60.0


def step_seconds(
    chip: Chip, *, bf16_flops: float, fp32_flops: float, moved_bytes: float, launches: float, syncs: float
) -> Range:
    """The device and the host's queueing overlap, so the slower of them counts. Nothing overlaps a sync."""
    compute = bf16_flops / chip.bf16_flops + fp32_flops / chip.fp32_flops
    memory = moved_bytes / chip.bytes_a_second
    best = max(compute / SHARE_OF_PEAK.high, memory, launches * LAUNCH_SECONDS.low)
    worst = max(compute / SHARE_OF_PEAK.low + memory, launches * LAUNCH_SECONDS.high)
    return Range(best + syncs * SYNC_SECONDS.low, worst + syncs * SYNC_SECONDS.high)


def compile_seconds(*, op_programs: int, graphs: int, graph_nodes: int) -> Range:
    programs = op_programs + graphs
    low = programs * OP_COMPILE_SECONDS.low + graph_nodes * NODE_COMPILE_SECONDS.low
    high = programs * OP_COMPILE_SECONDS.high + graph_nodes * NODE_COMPILE_SECONDS.high
    return Range(low / COMPILE_WORKERS.high, high / COMPILE_WORKERS.low)


class Work(NamedTuple):
    """The size of a decoder, as far as its arithmetic goes."""

    weights: float  # those that one token meets in the layers
    attention_width: float  # layers x heads x head size

    def forward_seconds(self, tokens: float, attention_area: float) -> float:
        # The smallest model with published times stands in for smaller ones. Those are mostly used to try a run out,
        # and should get the kind of plan that the real run will.
        scale = max(1.0, QWEN3_0_6B.weights / self.weights)
        flops = 2 * self.weights * tokens + 2 * self.attention_width * attention_area
        return scale * flops / (CHIPS["trn2"].bf16_flops * SHARE_OF_PEAK.middle)


QWEN3_0_6B = Work(weights=440e6, attention_width=28 * 16 * 128)
