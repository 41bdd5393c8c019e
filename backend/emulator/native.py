"""The C++ core. Importing this module builds it if need be."""

from collections.abc import Callable
from typing import Any

import torch

from neuron_hf.backend.emulator import build

core: Any = build.load()


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that runs inside an op, where Dynamo may be waiting to compile the next Python frame."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
