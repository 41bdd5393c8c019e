"""Make a checkpoint appear whole or not at all.

Why: a kill during a save leaves a folder that resume takes for the newest checkpoint.
Remove when: Trainer publishes checkpoints atomically.
"""

from contextlib import ExitStack
from types import ModuleType


def needed(module: ModuleType) -> bool:
    return False


def apply(module: ModuleType, undo: ExitStack) -> None:
    pass
