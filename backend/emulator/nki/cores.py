"""One physical core going through a kernel: the limits of Trn2, the memory in use, and the work done."""

import collections
import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

PARTITIONS = 128
SBUF_BYTES = 192 * 1024  # of a partition's 224 KiB. The compiler keeps a part, and this guess at it errs high
PSUM_BANKS = 8
BANK_BYTES = 2048
STATIONARY_COLUMNS = 128
MOVING_COLUMNS = 512


class KernelError(ValueError):
    """The kernel breaks a rule of NKI."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise KernelError(rule)


@dataclasses.dataclass
class Lifetime:
    """A tile takes room from the first instruction that touches it to the last."""

    room: int  # bytes a partition in SBUF, banks in PSUM
    first: int | None = None
    last: int = 0


@dataclasses.dataclass
class Core:
    index: int
    count: int
    computes: bool  # if not, instructions are only checked and counted
    step: int = 0
    sbuf: list[Lifetime] = dataclasses.field(default_factory=list)
    psum: list[Lifetime] = dataclasses.field(default_factory=list)
    flops: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    moved_bytes: int = 0
    row_sums: np.ndarray = dataclasses.field(default_factory=lambda: np.full((PARTITIONS, 1), np.nan, np.float32))

    def touch(self, lifetime: Lifetime) -> None:
        if lifetime.first is None:
            lifetime.first = self.step
        lifetime.last = self.step

    def check_budgets(self) -> None:
        size, banks = _peak(self.sbuf), _peak(self.psum)
        require(size <= SBUF_BYTES, f"The live tiles take {size} bytes a partition, and SBUF has {SBUF_BYTES}.")
        require(banks <= PSUM_BANKS, f"The live tiles take {banks} banks, and PSUM has {PSUM_BANKS}.")


_current: contextvars.ContextVar[Core] = contextvars.ContextVar("nki_core")


@contextlib.contextmanager
def running(core: Core) -> Iterator[None]:
    token = _current.set(core)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _current.reset(token)


def inside_kernel() -> bool:
    return _current.get(None) is not None


def current() -> Core:
    require(inside_kernel(), "NKI's functions work only inside a kernel. Put @nki.jit on the entry function.")
    return _current.get()


def _peak(lifetimes: list[Lifetime]) -> int:
    changes = []
    for one in lifetimes:
        if one.first is not None:
            changes += [(one.first, one.room), (one.last + 1, -one.room)]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
