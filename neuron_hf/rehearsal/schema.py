"""The plain data of a rehearsal: what each rank hands back, and the report. docs/rehearsal.md explains the keys."""

from typing import NotRequired, TypedDict

Parts = dict[str, int]  # bytes, by what holds them
Range = tuple[float, float]


class Run(TypedDict):
    name: str | None
    trainer: str | None
    path: str | None
    path_reason: str | None
    steps: int
    planned_steps: int | None
    by_epochs: NotRequired[bool]
    has_adapter: NotRequired[bool]


class Job(Run):
    target: str
    arguments: list[str]
    ranks: int


class Mark(TypedDict):
    """The start, a step or the end. It has each of the other counters too."""

    name: str
    programs: int


class Finding(TypedDict):
    event: str
    line: str
    code: str
    caller: str | None
    yours: bool
    times: int
    what: str
    fix: str
    planned: bool
    cause: NotRequired[str]


class Program(TypedDict):
    kind: str
    what: str
    change: str
    line: str
    launches: int


class Phase(TypedDict):
    name: str
    parts: Parts
    bytes: int
    projected: bool


class RankMemory(TypedDict):
    phases: list[Phase]
    ran_out_in: str | None
    refused_allocations: int


class Memory(RankMemory):
    fits: bool
    capacity_bytes: int
    peak_bytes: int
    peak_phase: str | None
    parts: Parts


class Shape(TypedDict):
    name: str
    slots: int


class Batch(TypedDict):
    step: int
    tokens: int
    slots: int


class Histogram(TypedDict):
    of: str
    width: int
    counts: list[int]


class Padding(TypedDict):
    shapes: list[Shape]
    row_lengths: list[int]
    batches: list[Batch]
    waste: float | None
    histogram: Histogram


class Modelled(TypedDict):
    compile_seconds: Range
    step_seconds: Range | None
    late_compile_seconds_a_step: Range | None


class Survey(TypedDict):
    rows: int | None
    sampled: int
    is_tokenized: bool  # or else lengths are guessed from characters
    median: int
    longest: int
    limit: int | None
    effect: str  # on a row that is over the limit
    share_over: float
    share_lost: float  # of the tokens
    tokens_a_row: float  # that are kept, of all its sequences
    context: float  # the length of the sequence that a token is in, on average


class Estimate(TypedDict):
    instance: str
    nodes: int
    cores: int
    batch_factor: int  # how many copies of the job's layout share a step
    fits: bool
    steps: int | None
    step_seconds: Range
    compile_seconds: Range
    run_seconds: Range | None  # compiling included
    cost: Range | None


class Graph(TypedDict):
    function: str
    direction: str
    content: str
    operations: int
    verdict: str
    failed: bool
    reason: str
    agreeing_launches: int
    undecided_launches: int
    error: float
    left_out: list[str]
    xla: dict[str, int] | None
    emulator: dict[str, int] | None


class Compiler(TypedDict):
    name: str
    graphs: list[Graph]


class RankResult(TypedDict):
    error: str | None
    notes: list[str]
    output_folders: list[str]
    run: Run
    timeline: list[tuple[str, dict[str, int]]]
    steps: list[dict[str, int]]  # the counts of each, without evaluation and saving
    data: Survey | None
    typos: list[str]
    findings: list[Finding]
    programs: list[Program]
    graphs: list[Graph]
    memory: RankMemory
    padding: Padding | None


class Report(TypedDict):
    version: int
    kind: str
    emulated: bool
    job: Job
    instance: str
    error: str | None
    late_compiles: int | None
    total: dict[str, int]
    a_step: dict[str, float] | None
    memory: Memory
    padding: Padding | None
    modelled: Modelled
    findings: list[Finding]
    notes: list[str]
    timeline: list[Mark]
    programs: list[Program]
    compiler: NotRequired[Compiler]
    data: NotRequired[Survey | None]
    estimates: NotRequired[list[Estimate]]
    typos: NotRequired[list[str]]
