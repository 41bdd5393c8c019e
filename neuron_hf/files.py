"""Reading and writing files that other processes may be using."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def sha256(path: Path) -> str:
    """Leaves the time of last use as it was, for the file's owner: pruning goes by it."""
    try:
        handle = os.open(path, os.O_RDONLY | getattr(os, "O_NOATIME", 0))
    except PermissionError:
        handle = os.open(path, os.O_RDONLY)
    with open(handle, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """What is written appears whole or not at all. A link at `path` is replaced, and never followed.

    Only its owner can read a `private` file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".tmp.{os.urandom(6).hex()}")
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o600 if private else 0o666)) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def lacks_a_tokenizer(model: str) -> bool:
    """For such a folder, Transformers would make up an empty one."""
    return os.path.isdir(model) and not os.path.exists(os.path.join(model, "tokenizer_config.json"))
