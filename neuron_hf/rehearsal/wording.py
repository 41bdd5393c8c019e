"""A report in words, shared by the terminal's table and the page."""

import os
import shlex
import textwrap
from collections.abc import Sequence

from tabulate import tabulate

from neuron_hf.rehearsal.schema import Estimate, Finding, Graph, Report, Survey

PARTS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer",
    "activations": "activations",
    "kv_cache": "KV cache",
}
MOST_FINDINGS = 6
_TIME_UNITS = ((3 * 3600, 3600, "h"), (180, 60, "min"), (1, 1, "s"), (0, 1e-3, "ms"))
_LESS_MEMORY = {
    "activations": "Lower the batch size or `max_length`, accumulate gradients instead, and checkpoint activations.",
    "kv_cache": "Lower `max_completion_length`, or generate fewer rows at a time.",
}
_LESS_STATE = "Shard the model over more cores with FSDP, or train a LoRA on bf16 weights."
_LESS_FROZEN = "Shard the model over more cores with FSDP, or load its frozen weights in bf16 or in 4 bits."
ESTIMATES = "The whole run (modelled, not measured on Trainium)"


def size(count: float) -> str:
    unit, name = next((pair for pair in ((2**30, "GiB"), (2**20, "MiB")) if count >= pair[0]), (2**10, "KiB"))
    return f"{number(count / unit, 3)} {name}"


def number(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if value >= 10 ** (digits - 1) else f"{float(f'{value:.{digits}g}'):g}"


def span(seconds: Sequence[float]) -> str:
    low, high = seconds
    unit, name = next((unit, name) for least, unit, name in _TIME_UNITS if high >= least)
    return f"{number(low / unit, 2)} to {number(high / unit, 2)} {name}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """A path may hold control characters, or bytes that are no text."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def title(report: Report) -> str:
    return report["job"]["name"] or os.path.basename(report["job"]["target"])


def command(report: Report) -> str:
    return " ".join([shlex.quote(report["job"]["target"]), *report["job"]["arguments"]])


def scope(report: Report) -> str:
    job = report["job"]
    steps = (
        f"{job['steps']} of {counted(job['planned_steps'], 'step')}"
        if job["planned_steps"]
        else counted(job["steps"], "step")
    )
    path = f", {job['trainer']} on the {job['path']} path" if job["path"] else ""
    return f"{steps} on {counted(job['ranks'], 'emulated core')} of a {report['instance']}{path}"


def verdict(report: Report) -> tuple[bool, str]:
    """Whether all is well, and a sentence."""
    memory, late = report["memory"], report["late_compiles"]
    if report["error"]:
        return False, f"The job failed. {report['error']}"
    if memory["ran_out_in"]:
        fit = f"It does not fit: the core ran out of memory ({memory['ran_out_in']})"
    else:
        fit = "It fits" if memory["fits"] else "These steps fit, but the largest batch that the data allows would not"
    if late:
        fit += f", {'but' if memory['fits'] else 'and'} {counted(late, 'program')} compiled late"
    elif late == 0 and memory["fits"]:
        fit += ", and nothing compiled late"
    if failed := failed_graphs(report):
        fit += f". {counted(len(failed), 'graph')} failed under XLA"
    if typos := report.get("typos"):
        fit += f". The script would fail after training, at {typos[0]}"
    if memory["fits"]:
        return not (late or failed or typos), f"{fit}."
    parts = memory["parts"]
    largest = max(_LESS_MEMORY, key=parts.__getitem__)
    is_state = (
        parts[largest] < memory["peak_bytes"] - memory["capacity_bytes"] or 2 * parts[largest] < memory["peak_bytes"]
    )
    less_state = _LESS_FROZEN if report["job"].get("has_adapter") else _LESS_STATE
    return False, f"{fit}. {less_state if is_state else _LESS_MEMORY[largest]}"


def failed_graphs(report: Report) -> list[Graph]:
    return [graph for graph in report["compiler"]["graphs"] if graph["failed"]] if "compiler" in report else []


def figures(report: Report) -> dict[str, tuple[str, str, bool]]:
    """By name: a value, a remark on it, and whether it is a cause for concern."""
    total, step, memory, late = report["total"], report["a_step"], report["memory"], report["late_compiles"]
    modelled, waste = report["modelled"], report["padding"]["waste"] if report["padding"] else None
    events = {finding["event"] for finding in report["findings"] if not finding["planned"]}
    attentions = total["plain_attentions"] + total["flash_attentions"]
    rows = {"programs": (f"{total['programs']:,}", f"of which {counted(total['graphs'], 'graph')}", False)}
    if step and late is not None:
        rows["late compiles"] = f"{late:,}", "after step 2", late > 0
        rows["syncs"] = number(step["syncs"]), "a step", "sync" in events
        rows["CPU fallbacks"] = number(step["fallbacks"]), "a step", "fallback" in events
    if attentions:
        share = f"{total['plain_attentions'] / attentions:.0%}"
        remark = f"of {attentions:,} passes" + ", where a mask is needed" * only_needed_masks(report)
        rows["non-flash attention"] = share, remark, "non-flash attention" in events
    peak = f"{'over ' * bool(memory['ran_out_in'])}{size(memory['peak_bytes'])}"
    rows["peak memory"] = peak, f"of {size(memory['capacity_bytes'])} a core", not memory["fits"]
    if waste is not None:
        rows["padding"] = f"{waste:.0%}", "of the token slots", False
    if "compiler" in report:
        graphs = report["compiler"]["graphs"]
        agreeing = sum(bool(graph["agreeing_launches"]) and not graph["failed"] for graph in graphs)
        failed = len(failed_graphs(report))
        rows["XLA on the CPU"] = (
            f"{agreeing:,}",
            f"of {counted(len(graphs), 'graph')} agree, {failed:,} fail",
            failed > 0,
        )
    rows["compile time"] = span(modelled["compile_seconds"]), "modelled, for a cold cache", False
    if modelled["step_seconds"]:
        compiling = modelled["late_compile_seconds_a_step"]
        remark = f"modelled, plus {span(compiling)} of compiling" if compiling else "modelled"
        rows["step time"] = span(modelled["step_seconds"]), remark, False
    return rows


def only_needed_masks(report: Report) -> bool:
    """Whether attention missed the flash kernel, and through no line's fault."""
    faults = (one for one in report["findings"] if one["event"] == "non-flash attention" and not one["planned"])
    return report["total"]["plain_attentions"] > 0 and not any(faults)


def data(survey: Survey) -> str:
    rows, sampled, limit = survey["rows"], survey["sampled"], survey["limit"]
    basis = [f"a sample of {sampled:,}"] * (sampled != rows) + ["their characters"] * (not survey["is_tokenized"])
    said = f"The data has {counted(rows, 'row') if rows else 'an unknown number of rows'}"
    said += f". Going by {' and '.join(basis)}, the" if basis else ". The"
    said += f" median has {survey['median']:,} tokens and the longest {survey['longest']:,}."
    if not survey["share_over"]:
        return said + (f" None is over max_length={limit}." if limit else "")
    over = f"{round(survey['share_over'] * (rows or sampled)):,} of {rows or sampled:,} rows"
    return (
        f"{said} {'About ' * bool(basis)}{over} are {survey['effect']} at max_length={limit}, "
        f"which loses {number(100 * survey['share_lost'], 2)}% of the tokens."
    )


def estimate_rows(estimates: Sequence[Estimate]) -> list[list[str]]:
    """The first is the heading. A column with nothing in it is left out."""
    rows = [["instance", "cores", "fits", "steps", "a step", "compiling", "in all", "cost"]]
    for one in estimates:
        total, cost = one["run_seconds"], one["cost"]
        rows.append(
            [
                f"{one['nodes']} x " * (one["nodes"] > 1) + one["instance"],
                f"{one['cores']:,}",
                "yes" if one["fits"] else "no",
                f"{one['steps']:,}" if one["steps"] else "",
                span(one["step_seconds"]),
                span(one["compile_seconds"]),
                span(total) if total else "",
                " to ".join(number(amount, 2) for amount in cost) if cost else "",
            ]
        )
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return list(map(list, zip(*columns, strict=True)))


def estimate_notes(estimates: Sequence[Estimate]) -> list[str]:
    said = ["Loading, evaluation, saving and the traffic between cores are left out."]
    if any(one["batch_factor"] > 1 for one in estimates):
        said.append("More cores hold copies of the job's layout, so the batch of a step grows with them.")
    if not estimates[0]["steps"]:
        said.append("The number of steps is not known, so neither is the whole time or the cost.")
    elif not any(one["cost"] for one in estimates):
        said.append("For the cost, give what you pay for an hour: --price AMOUNT, or --price TYPE=AMOUNT.")
    return said


def estimate_lines(estimates: Sequence[Estimate]) -> list[str]:
    if not estimates:
        return []
    cells = tabulate(estimate_rows(estimates), tablefmt="plain", disable_numparse=True)
    return ["", f"{ESTIMATES}:", textwrap.indent("\n".join([cells, *estimate_notes(estimates)]), "  ")]


def times(finding: Finding) -> str:
    noun = {"late compile": "program", "non-flash attention": "shape"}.get(finding["event"], "time")
    return counted(finding["times"], noun)


def table(report: Report) -> str:
    rows = [(name, value, remark) for name, (value, remark, _) in figures(report).items()]
    figures_table = textwrap.indent(tabulate(rows, tablefmt="plain", disable_numparse=True), "  ")
    lines = [f"{title(report)}: {scope(report)}", "", figures_table]
    if parts := report["memory"]["parts"]:
        lines += [
            "",
            f"At the peak: {', '.join(f'{PARTS[part]} {size(parts[part])}' for part in PARTS if parts[part])}.",
        ]
    found = [finding for finding in report["findings"] if not finding["planned"]]
    for finding in found[:MOST_FINDINGS]:
        caller = f", called from {finding['caller']}" if finding["caller"] else ""
        lines += ["", f"{finding['line']}{caller}: {finding['event']}, {times(finding)}: {finding['what']}"]
        lines += [f"    {finding['code']}"] * bool(finding["code"]) + [f"    Fix: {finding['fix']}"]
    if len(found) > MOST_FINDINGS:
        lines += ["", f"The page has {len(found) - MOST_FINDINGS} more."]
    for graph in failed_graphs(report):
        lines += ["", f"The {graph['direction']} graph of {graph['function']} {graph['verdict']}: {graph['reason']}"]
    lines += estimate_lines(report.get("estimates", []))
    return printable("\n".join([*lines, "", *notes(report), verdict(report)[1]]))


def notes(report: Report) -> list[str]:
    job = report["job"]
    path = [f"It takes the {job['path']} path: {job['path_reason']}."] if job["path_reason"] else []
    surveyed = [data(survey)] if (survey := report.get("data")) else []
    return [*path, *surveyed, *report["notes"], *(f"Also {typo}." for typo in report.get("typos", [])[1:])]
