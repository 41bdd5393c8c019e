"""The report of a rehearsal, as the plain data that is stored as JSON. docs/rehearsal.md lists its keys."""

from collections.abc import Mapping, Sequence
from typing import cast

from neuron_hf.hardware import Instance
from neuron_hf.monitoring.summary import SETTLING_STEPS
from neuron_hf.rehearsal import estimates, findings
from neuron_hf.rehearsal.jobs import Job
from neuron_hf.rehearsal.jobs.redaction import Redactor
from neuron_hf.rehearsal.schema import Estimate, Mark, Memory, Modelled, RankMemory, RankResult, Report, Run
from neuron_hf.shapes import cost_model

VERSION = 1


def assemble(
    job: Job, instance: Instance, capacity: int, ranks: int, seen: Sequence[RankResult], notes: Sequence[str]
) -> Report:
    """`seen` holds each rank's result. Each figure is that of the rank that fared worst."""
    worst = max(seen, key=lambda rank: (bool(rank["error"]), _late_compiles(rank) or 0))
    memory = max((_memory(rank["memory"], capacity) for rank in seen), key=lambda memory: memory["peak_bytes"])
    found = {
        (one["event"], one["line"], one["caller"], one["planned"]): one
        for rank in (*seen, worst)
        for one in rank["findings"]
    }
    timeline = worst["timeline"]
    steady = worst["steps"][SETTLING_STEPS:]
    total = {key: sum(counts[key] for _, counts in timeline) for key in timeline[0][1]}
    a_step = {key: sum(counts[key] for counts in steady) / len(steady) for key in total} if steady else None
    notes = [*notes, *worst["notes"]]
    if memory["refused_allocations"] and not memory["ran_out_in"]:
        notes.append("The core ran out of memory, and the job went on with less. Its log says what it gave up.")
    if steady and worst["run"]["trainer"] and not total["flash_attentions"] + total["plain_attentions"]:
        notes.append(
            "No attention went through SDPA, so none had the flash kernel. Eager attention and soft-caps do that."
        )
    if not steady and not worst["error"]:
        notes.append(f"The job ended within {SETTLING_STEPS} steps, too soon to tell whether it compiles late.")
    redact = Redactor(job)  # a report gets passed around
    for finding in found.values():
        finding["code"] = redact(finding["code"])
    return {
        "version": VERSION,
        "kind": "rehearsal",
        "emulated": True,
        "job": {"target": job.target, "arguments": redact.arguments, "ranks": ranks, **_redacted(worst["run"], redact)},
        "instance": instance.name,
        "error": redact(worst["error"]) if worst["error"] and not memory["ran_out_in"] else None,
        "late_compiles": _late_compiles(worst),
        "total": total,
        "a_step": a_step,
        "memory": memory,
        "padding": worst["padding"],
        "modelled": _modelled(cost_model.CHIPS[instance.chip], total, a_step),
        "findings": sorted(found.values(), key=findings.order),
        "notes": notes,
        "timeline": [cast(Mark, {"name": name, **counts}) for name, counts in timeline],
        "programs": worst["programs"],
        "data": worst["data"],
        "typos": [redact(typo) for typo in worst["typos"]],
    }


def whole_run(report: Report, cores: int, prices: estimates.Prices) -> list[Estimate]:
    """On `cores`, of which the rehearsal may have run only some replicas."""
    job, a_step = report["job"], report["a_step"]
    if a_step is None or report["error"] or report["memory"]["ran_out_in"]:
        return []
    late = report["modelled"]["late_compile_seconds_a_step"] or (0, 0)  # at worst it never stops compiling
    times = {name: _step_seconds(chip, a_step) for name, chip in cost_model.CHIPS.items()}
    steps, by_epochs = job["planned_steps"], job.get("by_epochs", False)
    run = estimates.Run(
        report["instance"],
        cores,
        steps * job["ranks"] / cores if steps and by_epochs else steps,
        by_epochs,
        {name: (low, high + late[1]) for name, (low, high) in times.items()},
        report["modelled"]["compile_seconds"],
        report["memory"]["peak_bytes"],
    )
    return estimates.of(run, prices)


def is_late(mark_name: str, steps: int) -> bool:
    return steps > SETTLING_STEPS if mark_name == "end" else mark_name.isdecimal() and int(mark_name) > SETTLING_STEPS


def _redacted(run: Run, redact: Redactor) -> Run:
    name, reason = run["name"], run["path_reason"]
    return {**run, "name": name if name and redact(name) == name else None, "path_reason": reason and redact(reason)}


def _late_compiles(rank: RankResult) -> int | None:
    late = [counts["programs"] for name, counts in rank["timeline"] if is_late(name, rank["run"]["steps"])]
    return sum(late) if late else None


def _memory(seen: RankMemory, capacity: int) -> Memory:
    peak = max(seen["phases"], key=lambda phase: phase["bytes"], default=None)
    peak_bytes = peak["bytes"] if peak else 0
    return {
        "fits": peak_bytes <= capacity,
        "capacity_bytes": capacity,
        **seen,
        "peak_bytes": peak_bytes,
        "peak_phase": peak["name"] if peak else None,
        "parts": peak["parts"] if peak else {},
    }


def _modelled(chip: cost_model.Chip, total: Mapping[str, int], a_step: Mapping[str, float] | None) -> Modelled:
    compiling = _compile_seconds(total)
    if a_step is None:
        return {"compile_seconds": compiling, "step_seconds": None, "late_compile_seconds_a_step": None}
    return {
        "compile_seconds": compiling,
        "step_seconds": _step_seconds(chip, a_step),
        "late_compile_seconds_a_step": _compile_seconds(a_step) if a_step["programs"] else None,
    }


def _step_seconds(chip: cost_model.Chip, a_step: Mapping[str, float]) -> cost_model.Range:
    counted = ("bf16_flops", "moved_bytes", "transferred_bytes", "launches", "graph_launches", "syncs")
    work = {key: a_step[key] for key in counted}
    work["fp32_flops"] = a_step["flops"] - a_step["bf16_flops"]
    return cost_model.step_seconds(chip, times=cost_model.CALIBRATED, **work)


def _compile_seconds(counts: Mapping[str, float]) -> cost_model.Range:
    graphs, nodes = counts["graphs"], counts["graph_nodes"]
    return cost_model.compile_seconds(op_programs=counts["programs"] - graphs, graphs=graphs, graph_nodes=nodes)
