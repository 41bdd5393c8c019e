"""`neuron-hf rehearse [OPTIONS] SCRIPT.py|RECIPE ...`"""

import argparse
import io
import signal
import sys
from pathlib import Path

from neuron_hf.errors import UsageError
from neuron_hf.monitoring.summary import SETTLING_STEPS
from neuron_hf.rehearsal import compiler, estimates, jobs, layout, next_command, wording
from neuron_hf.rehearsal import run as rehearsal
from neuron_hf.rehearsal.jobs.redaction import Redactor

STEPS = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help=f"training steps to run ({STEPS})")
    add("--ranks", type=int, metavar="N", help=f"of a script, up to {layout.MOST_RANKS} (1). A recipe states its own")
    add("--instance", metavar="TYPE", help=f"to compare with (the recipe's, or {rehearsal.DEFAULT_INSTANCE})")
    add(
        "--report", type=Path, metavar="FOLDER", help=f"for the page, the JSON and the log ({rehearsal.DEFAULT_FOLDER})"
    )
    add("--compiler", choices=compiler.NAMES, help="also compile and run each graph with this, and compare the results")
    add("--strict", action="store_true", help="fail on a late compile, an overflow or a graph that --compiler fails")
    add("--shapes-only", action="store_true", help="only size the job or a model, without weights: any size will do")
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="with --shapes-only, size a script as if it had this setting of a recipe; may be repeated",
    )
    add(
        "--price",
        action="append",
        default=[],
        metavar="[TYPE=]AMOUNT",
        help="what you pay for an hour of the job's instance, or of that type, to get a cost; may be repeated",
    )
    jobs.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the user's lines are shown, whatever the locale
    given = jobs.Job(arguments.job, tuple(arguments.job_arguments))
    jobs.check_order(given.arguments, given.is_script, ["--strict", "--shapes-only", "--unprotected", "--compiler"])
    jobs.check_order([word.partition("=")[0] for word in given.arguments], given.is_script, ["--price", "--set"])
    if arguments.set and not (arguments.shapes_only and given.is_script):
        raise UsageError("--set is for a script under --shapes-only. A recipe takes key=value after its name.")
    prices = estimates.read_prices(arguments.price)
    with Redactor(given).in_refusals():
        return _size(arguments, prices) if arguments.shapes_only else _rehearse(arguments, prices)


def _rehearse(arguments: argparse.Namespace, prices: estimates.Prices) -> int:
    job, ranks = jobs.from_arguments(arguments)
    steps = STEPS if arguments.steps is None else arguments.steps
    if steps <= SETTLING_STEPS:
        raise UsageError(f"--steps must be over {SETTLING_STEPS}: only a compile after step {SETTLING_STEPS} is late.")
    if ranks is not None and not job.is_script:
        raise UsageError("--ranks is for scripts. Give a recipe an override, such as hardware=2-cores.")
    if ranks is not None and not 1 <= ranks <= layout.MOST_RANKS:
        raise UsageError(f"--ranks must be from 1 to {layout.MOST_RANKS}, the cores of the emulated chip, not {ranks}.")

    try:
        report, folder = rehearsal.rehearse(
            job, steps, ranks or 1, arguments.instance, arguments.report, arguments.compiler, prices
        )
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    if report is None:
        print(wording.printable(f"The job's output is in {folder / rehearsal.LOG}"))
        return 1
    print(wording.table(report))
    print(wording.printable(f"See {folder / rehearsal.PAGE}, with {rehearsal.JSON} and {rehearsal.LOG} beside it."))
    print(wording.printable(next_command.after_rehearsal(job, report, arguments.config)))
    is_well, _ = wording.verdict(report)
    return int(bool(report["error"]) or (arguments.strict and not is_well))


def _size(arguments: argparse.Namespace, prices: estimates.Prices) -> int:
    from neuron_hf.rehearsal import sizing
    from neuron_hf.rehearsal.sizing import script

    is_script = jobs.Job(arguments.job).is_script
    if arguments.steps is not None:
        raise UsageError("--shapes-only takes no --steps.")
    if not is_script and (arguments.ranks is not None or arguments.config):
        raise UsageError("--ranks and --config are for scripts. Use overrides, such as hardware=4-cores.")
    if arguments.ranks is not None and arguments.ranks < 1:
        raise UsageError(f"--ranks must be at least 1, not {arguments.ranks}.")
    if arguments.compiler:
        raise UsageError("--shapes-only computes no values, so --compiler has none to compare. Leave one out.")
    folder = arguments.report or rehearsal.DEFAULT_FOLDER
    rehearsal.check_writable(folder)
    instance = [f"hardware.instance={arguments.instance}"] if arguments.instance else []
    if is_script:
        job = jobs.parse(arguments.job, arguments.job_arguments)._replace(is_protected=not arguments.unprotected)
        stated = script.hardware_of(arguments.config, arguments.ranks)
        sized, place = script.size(job, stated, [*arguments.set, *instance], prices)
        advice = next_command.after_sizing_a_script(job, sized, place, arguments)
    else:
        job = jobs.Job(arguments.job, (*arguments.job_arguments, *instance))
        sized = sizing.size(job.target, job.arguments, reads_data=True, prices=prices)
        advice = next_command.after_sizing(job, sized, arguments.price)
    print(wording.printable(str(sized)), flush=True)
    rehearsal.clear(folder)
    rehearsal.write_json(folder, sized.as_json())
    print(wording.printable(f"See {folder / rehearsal.JSON}, in place of any earlier report."), file=sys.stderr)
    print(wording.printable(advice))
    return int(arguments.strict and not sized.fits)
