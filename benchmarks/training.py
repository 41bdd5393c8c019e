"""Training with neuron-hf beside stock TRL, both on the emulator, each run in a process of its own.

python -m benchmarks.training                  # print every section
python -m benchmarks.training --write head     # and put that one into docs/performance.md
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from typing import TypeVar

import numpy as np

from benchmarks import head, pages, published
from benchmarks.published import QWEN3
from benchmarks.workload import LONG_RUN, SETTLING_STEPS, TRAINERS, Figures, Workload, measure, seconds_to_first_step
from neuron_hf.shapes import cost_model
from neuron_hf.training import arithmetic
from tests.support import processes

# With a seventh of the layers, every term of the narrow model's FLOPs is a 56th of Qwen3-0.6B's, and the planner treats
# it as the real one.
QWEN3_SHARE = 56
STOCK_SETTINGS = {"SFT": [{"torch_compile": True}, {"padding_free": True, "max_length": None}]}
THREADS = {"OMP_NUM_THREADS": "1"}  # so that a process's CPU time is its work, and not threads that spin
T = TypeVar("T")


def call(stock: bool, function: Callable[..., T], *args: object) -> T:
    return processes.call((processes.STOCK_ON_NEURON if stock else processes.NEURON) | THREADS, function, *args).value


def both(workload: Workload) -> tuple[Figures, Figures]:
    with ThreadPoolExecutor() as threads:
        stock, ours = threads.map(lambda is_stock: call(is_stock, measure, workload), (True, False))
    return stock, ours


def rounded(seconds: cost_model.Range, unit: float = 1.0) -> str:
    return f"{float(f'{seconds.middle / unit:.2g}'):,g}"


def modelled_step(figures: Figures, chip: str) -> cost_model.Range:
    names = ("bf16_flops", "fp32_flops", "moved_bytes", "transferred_bytes", "launches", "graph_launches", "syncs")
    return cost_model.step_seconds(cost_model.CHIPS[chip], **{name: figures.a_step[name] for name in names})


def programs(figures: Figures) -> int:
    """As SDK 2.34 has it by default."""
    return figures.total.programs_with_dynamic_kernels


def late_compiles(figures: Figures, steps: int) -> int:
    return round(figures.a_step["programs_with_dynamic_kernels"] * (steps - SETTLING_STEPS))


def counts(write: bool) -> str:
    rows, runs = [], {}
    for trainer in TRAINERS:
        workload = Workload(trainer)
        stock, ours = runs[trainer] = both(workload)
        rows.append(count_row(f"{trainer}, stock", stock))
        for config in STOCK_SETTINGS.get(trainer, []):
            name = f"{trainer}, stock, `{next(iter(config))}`"
            rows.append(count_row(name, call(True, measure, replace(workload, config=config))))
        rows.append(count_row(f"**{trainer}, neuron-hf**", ours))
    if write:
        plot(runs)
    header = ["Run", "Programs", "Late", "Programs, kernels off", "Late, kernels off", "Graphs", "Launches"]
    header += ["Syncs", "Fallbacks", "Flash share", "KB moved"]
    header += ["Model: ms a step, Trn2", "Model: minutes compiling", "The same, kernels off"]
    return pages.table(header, rows)


def count_row(name: str, figures: Figures) -> list[object]:
    total, step = figures.total, figures.a_step
    flash = total.flash_attentions / max(1, total.flash_attentions + total.plain_attentions)
    graphs = {"graphs": total.graphs, "graph_nodes": figures.graph_nodes}
    settings = programs(figures), total.programs
    compiling = [cost_model.compile_seconds(op_programs=count - total.graphs, **graphs) for count in settings]
    counted = [programs(figures), late_compiles(figures, Workload.steps), total.programs, figures.late_compiles]
    counted += [total.graphs, step["launches"], step["syncs"], step["fallbacks"]]
    return [
        name,
        *(f"{value:,.0f}" for value in counted),
        f"{flash:.2f}",
        f"{step['transferred_bytes'] / 1024:,.0f}",
        rounded(modelled_step(figures, "trn2"), 1e-3),
        *(rounded(seconds, 60) for seconds in compiling),
    ]


def plot(runs: dict[str, tuple[Figures, Figures]]) -> None:
    from matplotlib.figure import Figure

    measures: dict[str, Callable[[Figures], float]] = {
        "Programs compiled in 20 steps": programs,
        "Launches a step": lambda figures: figures.a_step["launches"],
        "Host syncs a step": lambda figures: figures.a_step["syncs"],
    }
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (title, value) in zip(figure.subplots(1, 3, sharey=True), measures.items(), strict=True):
        for side, (label, colour) in enumerate([("stock TRL", "#9aa0a6"), ("neuron-hf", "#1a73e8")]):
            values = [value(pair[side]) for pair in runs.values()]
            bars = axes.barh(np.arange(len(runs)) + 0.4 * side - 0.2, values, 0.4, label=label, color=colour)
            axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
        axes.set(title=title, yticks=range(len(runs)), yticklabels=list(runs), xticks=[], xmargin=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle("Counted on the emulator, not on Trainium", fontsize=10)
    figure.savefig(pages.DOCS / "counts.png", dpi=100)


def cpu(write: bool) -> str:
    rows = []
    for trainer in TRAINERS:
        stock, ours = (run.a_step["seconds"] for run in both(Workload(trainer, config={"bf16": False})))
        rows.append([trainer, f"{stock:.2f}", f"{ours:.2f}", f"{ours / stock:.2f}"])
        print(*rows[-1], flush=True)
    return pages.table(["20 steps in fp32", "Stock, CPU: s a step", "neuron-hf", "Ratio"], rows)


def slots(write: bool) -> str:
    runs = {"20 steps": (20, None), "100 steps of a run of 100,000": (100, 10 * LONG_RUN)}
    rows = []
    for name, (steps, announced) in runs.items():
        stock, ours = both(Workload(steps=steps, announced_steps=announced, layers=1, config={"bf16": False}))
        shares = (f"{run.a_step['tokens'] / run.a_step['slots']:.1%}" for run in (stock, ours))
        rows.append([name, *shares, ours.total.graphs, ours.late_compiles])
    return pages.table(["SFT, 1 layer", "Stock: slots with a token", "neuron-hf", "Its graphs", "Late"], rows)


def flops(write: bool) -> str:
    rows = []
    for trainer in ("SFT", "DPO", "GRPO"):
        stock, ours = both(Workload(trainer, 12, LONG_RUN, sizes=QWEN3, given_completions=trainer == "GRPO"))
        least, excess = ours.a_step[arithmetic.MINIMUM], arithmetic.over_the_minimum(ours.a_step)
        ratios = (f"{run.a_step['flops'] / least:.2f}" for run in (stock, ours))
        name = trainer.replace("GRPO", "GRPO's training passes")
        rows.append([name, f"{least * QWEN3_SHARE / 1e12:.1f}", *ratios, *(f"{x:.2f}" for x in excess.values())])
    header = ["Qwen3-0.6B, 10 steps of a long run", "Minimum: TFLOP a step", "Stock over it", "neuron-hf over it"]
    return pages.table([*header, *(f"Of that, {name}" for name in excess)], rows)


def node(write: bool) -> str:
    counts = published.best_grpo_step()
    seconds = cost_model.step_seconds(cost_model.CHIPS["trn2"], **counts)
    cells = [f"{counts[name]:,.0f}" for name in ("launches", "syncs")]
    cells += [rounded(seconds), f"{seconds.low:.1f} to {seconds.high:.1f}"]
    header = ["GRPO on a Trn2 node", "Launches a step", "Syncs", "Model: s a step", "Its range"]
    return pages.table(header, [["neuron-hf", *cells]])


def head_alone(write: bool) -> str:
    rows = []
    for name, stock in (("Stock", True), ("neuron-hf", False)):
        result = call(stock, head.measure, stock)
        rows.append([name, f"{result['seconds']:.1f}", f"{result['megabytes']:,.0f}", result["launches"]])
    rows.append(["Three bare matmuls", f"{call(True, head.bare_matmul_seconds):.1f}", "", 3])
    return pages.table(["2,048 x 1,024 x 151,936 in bf16", "CPU: s", "MB, with the gradient", "Launches"], rows)


def memory(write: bool) -> str:
    lengths, config = (1024, 2048, 4096, 8192), {"per_device_train_batch_size": 1, "max_length": None}
    runs = [both(Workload(steps=3, layers=1, text_length=length // 2 - 1, config=config)) for length in lengths]
    rows = [
        [name, *(f"{pair[side].peak_bytes / 2**20:,.0f}" for pair in runs)]
        for side, name in enumerate(("Stock", "neuron-hf"))
    ]
    return pages.table(["Peak MB, one padded row, 1 layer", *(f"{length:,} tokens" for length in lengths)], rows)


def planning(write: bool) -> str:
    rows = []
    for trainer in ("SFT", "GRPO"):
        workloads = [Workload(trainer, layers=1, rows=count, text_length=8) for count in (2_000, 200_000)]
        small, large = ([call(stock, seconds_to_first_step, each) for stock in (True, False)] for each in workloads)
        rows.append([trainer, *(f"{seconds:.1f}" for pair in zip(small, large, strict=True) for seconds in pair)])
    header = ["CPU: s before step 1", "Stock, 2,000 rows", "200,000 rows", "neuron-hf, 2,000 rows", "200,000 rows"]
    return pages.table(header, rows)


SECTIONS = {"counts": counts, "cpu": cpu, "slots": slots, "flops": flops, "node": node}
SECTIONS |= {"head": head_alone, "memory": memory, "planning": planning}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--write", action="store_true", help="put the results into docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(sorted(unknown))}. Choose from {', '.join(SECTIONS)}.")
    releases = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    origin = f"*Emulator, one thread, {pages.processor()}; {releases}.*"
    for name in arguments.sections or SECTIONS:
        text = f"{SECTIONS[name](arguments.write)}\n\n{origin}"
        print(text, end="\n\n", flush=True)
        if arguments.write:
            pages.replace_section("performance.md", name, text)


if __name__ == "__main__":
    main()
