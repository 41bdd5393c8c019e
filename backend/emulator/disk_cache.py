"""The emulated compile cache on disk."""

import contextlib
import os
from pathlib import Path

DISK_FORMAT = "emulated-v1"  # a folder of its own, so that a real cache is never mixed with these empty files


def holds(digest: str) -> bool:
    """Whether an earlier process compiled this. Later ones will find that this one did."""
    if os.environ.get("TORCH_NEURONX_NEFF_DISABLE_CACHE", "0") not in ("", "0"):
        return False
    folder = Path(os.environ.get("TORCH_NEURONX_NEFF_CACHE_DIR") or "/tmp/neff_cache", DISK_FORMAT, digest[:2])
    with contextlib.suppress(OSError):  # a cache that cannot be written only means more compiles
        if (folder / digest).exists():
            return True
        folder.mkdir(parents=True, exist_ok=True)
        (folder / digest).touch()
    return False
