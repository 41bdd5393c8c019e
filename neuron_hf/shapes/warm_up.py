"""Runs the calls that compile a plan, before the first step, and leaves no trace of them."""

import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from neuron_hf import backend, log
from neuron_hf.backend import errors, rng
from neuron_hf.model import origins

Job = Callable[[], object]

SECONDS_A_LINE = 30.0  # where there is no bar
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} calls{postfix} [{elapsed}, {remaining} left]"


def run(jobs: Sequence[Job], model: nn.Module, quiet: bool) -> None:
    """No hook of the model's weights fires, and their gradients, the modules' modes and all generators are put back."""
    with generators_kept(), ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for weight in model.parameters():
            _set_aside(weight, undo)
        with _progress(len(jobs), quiet) as advance:
            for job in jobs:
                with errors.raised_in_place():
                    job()
                advance()


@contextmanager
def _progress(calls: int, quiet: bool) -> Iterator[Callable[[], None]]:
    """A pass compiles the programs of one shape, and how many those are shows only once it has run."""
    before, start, done, is_over = backend.counters(), time.monotonic(), 0, threading.Event()
    said_at = start

    def programs() -> str:
        now = backend.counters()
        if now.programs is None:
            return "its programs"
        cached = (now.disk_hits or 0) - (before.disk_hits or 0)
        count = now.programs - (before.programs or 0)
        return f"{count} program{'s' * (count != 1)}" + f" ({cached} from the cache)" * bool(cached)

    def advance() -> None:
        nonlocal done, said_at
        done, now = done + 1, time.monotonic()
        bar.set_postfix_str(programs(), refresh=False)
        bar.update()
        if quiet and done < calls and now - said_at >= SECONDS_A_LINE:
            said_at, left = now, tqdm.format_interval((now - start) / done * (calls - done))
            log.announce(f"compiling: {done} of {calls} calls, {programs()}, about {left} left")

    def tick() -> None:  # a compile can take minutes, and a clock that stands still looks like a hang
        while not is_over.wait(1):
            bar.refresh()

    is_hidden = quiet or not calls
    with tqdm(total=calls, desc="[neuron-hf] compiling", bar_format=_BAR, disable=is_hidden) as bar:
        if not is_hidden and sys.stderr.isatty():  # a log would get a line for each second
            threading.Thread(target=tick, daemon=True).start()
        try:
            yield advance
        finally:
            is_over.set()
    if calls:
        log.announce(f"warm-up made {programs()} in {tqdm.format_interval(time.monotonic() - start)}")


@contextmanager
def generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), rng.streams_kept():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _set_aside(weight: nn.Parameter, undo: ExitStack) -> None:
    undo.callback(weight.requires_grad_, weight.requires_grad)  # PEFT sets it when it switches adapters
    undo.callback(setattr, weight, "grad", weight.grad)
    weight.grad = None
    for hooks in filter(None, (weight._backward_hooks, weight._post_accumulate_grad_hooks)):
        undo.callback(hooks.update, dict(hooks))
        undo.callback(hooks.clear)
        for key in [key for key, hook in hooks.items() if not origins.home(hook).startswith("neuron_hf.")]:
            del hooks[key]  # autograd holds this very table
