"""Rows of the planned lengths get the flash kernel in both directions, and attention is right with or without it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch._dynamo
from torch.nn.functional import scaled_dot_product_attention

from neuron_hf import backend
from neuron_hf.backend import aws
from neuron_hf.backend.aws import Attention
from neuron_hf.backend.regions import compiled
from neuron_hf.backend.transfer import upload
from neuron_hf.cli.verify.findings import Finding, expect, within
from neuron_hf.cli.verify.probes import error_of, worst
from neuron_hf.training.attention import Rows

HEADS, HEAD_SIZE = 4, 64
LIMITS = {torch.bfloat16: 2e-2, torch.float32: 1e-3}


class Case(NamedTuple):
    length: int
    dtype: torch.dtype = torch.bfloat16
    key_heads: int = 2
    masked: bool = False
    sequences: int = 1  # end to end in the row
    window: int | None = None


RELIED_ON = {f"{length} causal tokens in bfloat16": Case(length) for length in (128, 256, 512, 1536)}
RELIED_ON["256 causal tokens in float32"] = Case(256, torch.float32)
RELIED_ON["512 causal tokens with one key head"] = Case(512, key_heads=1)  # the backward kernel then takes one core
RELIED_ON["4 sequences in 512 tokens"] = Case(512, sequences=4)
RELIED_ON["4 sequences in 640 tokens, in parts"] = Case(640, sequences=4)
RELIED_ON["4 sequences in 1024 tokens with a window"] = Case(1024, sequences=4, window=128)
# The planner keeps clear of these, so a kernel for them would only be good news.
AVOIDED = [
    ("640 tokens", Case(640), "flash forward, plain backward"),
    ("a mask", Case(256, masked=True), "plain forward, plain backward"),
]


def flash_kernels() -> Iterator[Finding]:
    for name, case in RELIED_ON.items():
        kernels, error = _measure(case)
        is_flash = all(kernel.is_flash for kernel in kernels) if kernels else None
        yield expect(f"{name} get the flash kernel", is_flash, "" if is_flash else _in_words(kernels))
        yield within(f"{name} match the CPU", error, LIMITS[case.dtype])
    for name, case, assumed in AVOIDED:
        kernels, error = _measure(case)
        yield Finding("note", f"the kernels with {name}", f"{_in_words(kernels)}; assumed: {assumed}")
        yield within(f"attention with {name} matches the CPU", error, LIMITS[case.dtype])


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)


def _attend_packed(rows: Rows, window: int | None, *operands: torch.Tensor) -> torch.Tensor:
    return rows.attend(window, None, torch.nn.Identity, *operands).transpose(1, 2)  # type: ignore[arg-type]


def _measure(case: Case) -> tuple[list[Attention], float]:
    """What ran, if the device tells it for both directions, and the worst error of the result and the gradients."""
    shapes = [(1, heads, case.length, HEAD_SIZE) for heads in (HEADS, HEADS, case.key_heads, case.key_heads)]
    pull, *inputs = (torch.randn(shape).to(case.dtype) for shape in shapes)
    owners, reach = torch.arange(case.length) * case.sequences // case.length, 101 if case.masked else case.window
    visible = (owners[:, None] == owners).tril().triu(1 - (reach or case.length))
    mask = visible if case.masked or case.sequences > 1 else None
    exact = [x.float().detach().requires_grad_() for x in inputs]
    (expected := _attend(*exact, mask)).backward(pull.float())  # type: ignore[call-arg]

    ours = [x.to(backend.DEVICE).requires_grad_() for x in inputs]
    torch._dynamo.reset()
    with aws.watching_attention() as seen:
        if case.sequences > 1:
            rows = Rows(upload(owners[None]), upload(owners[None]), case.sequences)
            result = compiled(_attend_packed)(rows, case.window, *ours)
        else:
            result = compiled(_attend)(ours[0], ours[1], ours[2], None if mask is None else mask.to(backend.DEVICE))
        result.backward(pull.to(backend.DEVICE))
    errors = [error_of(mine.grad, theirs.grad) for mine, theirs in zip(ours, exact, strict=True)]  # type: ignore[arg-type]
    is_whole = len({kernel.direction for kernel in seen}) == 2
    return list(dict.fromkeys(seen)) if is_whole else [], worst(error_of(result, expected), *errors)


def _in_words(kernels: list[Attention]) -> str:
    words = [
        f"{'flash' if is_flash else 'plain'} {direction}" + f" after {error}" * bool(error)
        for direction, is_flash, error in kernels
    ]
    return ", ".join(words) or "this device does not say which kernel ran"
