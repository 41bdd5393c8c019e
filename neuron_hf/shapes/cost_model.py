"""A roofline model of time on Trainium. Nothing here was measured by us: every result is a range, and a model.

`python -m benchmarks.calibration` fits it to published runs, and shows how far it is from each.
"""

import math
from typing import NamedTuple

from neuron_hf.backend import verified
from neuron_hf.shapes.shape import Shape

LAYERS_A_LAUNCH = 8  # about the most; a larger graph would cost too much to compile
_BYTES_A_WEIGHT = 8  # that a pass moves: it reads the weight, writes a narrow copy and reads that
_LAYER_NODES = 600
_HEAD_TILE = 128  # the tensor engine takes a head in pieces of this size


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, estimate: float) -> "Range":
        """Wide enough to hold the published figure that the model misses by most."""
        return cls(estimate / 2.5, estimate * 2.5)

    @property
    def middle(self) -> float:
        return math.sqrt(self.low * self.high)


class Chip(NamedTuple):
    """One logical core."""

    bf16_flops: float
    fp32_flops: float
    bytes_a_second: float


class Times(NamedTuple):
    """In seconds, where the name gives no other unit. The first four are fitted."""

    op_compile: float  # what one more eager program adds to a run; each takes longer, but they overlap
    op_launch: float
    share_of_peak: float  # of the arithmetic and of the memory's bandwidth
    host_bytes_a_second: float
    # Source: 4.3 to 5.5 s for a lone small program, in the sample report of torch-neuronx's statistics guide.
    graph_compile: float = 4.9
    # Assumed, so that the graphs of one shape, of about 600 ops in all, come to `shape_compile`.
    node_compile: float = 0.055
    # Source: users' reports. They give 0.09 ms at the least, 1.2 ms for a call that took 3 ms without the runtime's
    # cache of DMA rings, 1.5 ms with collectives, and 5 ms with 500 tensors.
    graph_launch: float = 1.2e-3
    # Assumed: a round trip to the host costs a few launches.
    sync: float = 3e-4
    # Source: TRL's Trainium guide, about a minute for each new batch shape.
    shape_compile: float = 60.0
    # Assumed for a compiled layer: 16% of Trn2's peak. Stock TRL's published steps come to 8% and 12%.
    layer_flops_a_second: float = 26.4e12

    @property
    def layer_compile(self) -> float:
        """What one more layer adds to the graphs of a shape."""
        return _LAYER_NODES * self.node_compile


# Source: the Neuron SDK's architecture pages, divided by the four logical cores of a chip.
CHIPS = {"trn2": Chip(166.8e12, 45.25e12, 0.725e12), "trn3": Chip(167.8e12, 45.75e12, 1.225e12)}
CALIBRATED = Times(op_compile=0.45, op_launch=1.3e-4, share_of_peak=0.51, host_bytes_a_second=14e9)


def own_times() -> Times:
    """The calibrated times, corrected by those that `verify` measured on this machine.

    A correction is a power of 2. Machines of one kind then mostly agree on a plan, and can share its programs.
    """
    measured = verified.in_force().times
    return Times(
        *(
            value * 2 ** round(math.log2(measured.get(name, value) / value))
            for name, value in CALIBRATED._asdict().items()
        )
    )


def step_seconds(
    chip: Chip,
    *,
    bf16_flops: float,
    fp32_flops: float,
    moved_bytes: float,
    launches: float,
    syncs: float,
    graph_launches: float = 0,
    transferred_bytes: float = 0,
    times: Times = CALIBRATED,
) -> Range:
    """The device and the host's queueing overlap, so the slower of them counts. Nothing overlaps a sync or a copy."""
    at_peak = bf16_flops / chip.bf16_flops + fp32_flops / chip.fp32_flops + moved_bytes / chip.bytes_a_second
    queueing = (launches - graph_launches) * times.op_launch + graph_launches * times.graph_launch
    waiting = syncs * times.sync + transferred_bytes / times.host_bytes_a_second
    return Range.around(max(at_peak / times.share_of_peak, queueing) + waiting)


def compile_seconds(*, op_programs: float, graphs: float, graph_nodes: float, times: Times = CALIBRATED) -> Range:
    return Range.around(
        op_programs * times.op_compile + graphs * times.graph_compile + graph_nodes * times.node_compile
    )


class Work(NamedTuple):
    """The size of a decoder, as far as its time goes."""

    weights: float  # those that one token meets in the layers
    attention_width: float  # layers x heads x head size
    layers: int = 1
    head_size: int = 128
    window: int | None = None  # the widest that any layer has
    most_layers_a_program: int = LAYERS_A_LAUNCH

    def as_planned(self) -> "Work":
        """The smallest model with published times stands in for smaller ones. Those are mostly used to try a run out,
        and should get the kind of plan that the real run will."""
        return self if self.weights >= QWEN3_0_6B.weights else QWEN3_0_6B

    def forward_flops(self, tokens: float, attention_area: float) -> float:
        return 2 * self.weights * tokens + 2 * self.attention_width * attention_area

    def forward_seconds(self, tokens: float, attention_area: float, layers_a_program: int = 1) -> float:
        """On this machine. A smaller shape saves nothing once launches, or reading the weights, are the slower part."""
        work, times = self.as_planned(), own_times()
        arithmetic = work.forward_flops(tokens, attention_area) / times.layer_flops_a_second
        reading = work.weights * _BYTES_A_WEIGHT / (times.share_of_peak * CHIPS["trn2"].bytes_a_second)
        return max(arithmetic, reading, work.layers / layers_a_program * times.graph_launch)

    def pass_seconds(self, shape: Shape, sequences: int, layers_a_program: int | None = None) -> float:
        """Of the packed layout, where rows of several `sequences` make each head wider by that number."""
        size = self.as_planned().head_size
        widening = math.ceil((size + sequences * (sequences > 1)) / _HEAD_TILE) / math.ceil(size / _HEAD_TILE)
        area = shape.tokens * shape.length * widening
        return self.forward_seconds(shape.tokens, area, layers_a_program or self.most_layers_a_program)


QWEN3_0_6B = Work(weights=440e6, attention_width=28 * 16 * 128, layers=28)
