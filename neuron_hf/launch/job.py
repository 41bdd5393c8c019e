"""A job as each of its nodes reads it. It holds no secret."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

from neuron_hf.launch import stored


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    program: str  # a script's path, or a module's name
    is_module: bool
    arguments: list[str]
    directory: str  # where it starts
    folder: str  # the run's own
    nodes: int
    cores: int | None  # of each node; None for all that it has
    accelerate: dict[str, Any]  # an Accelerate config, less its sizes and addresses
    variables: dict[str, str]
    grace: int  # seconds from SIGTERM to SIGKILL

    @property
    def output(self) -> Path:
        return Path(self.folder, "output")

    @property
    def profile(self) -> Path:
        return Path(self.folder, "profile")

    @property
    def text(self) -> str:
        return stored.dumps(dataclasses.asdict(self))

    @property
    def path(self) -> Path:
        """Named by its content, so that a later job of the same run leaves one that is still queued alone."""
        return Path(self.folder, f"job-{hashlib.sha256(self.text.encode()).hexdigest()[:8]}.json")

    def write(self) -> None:
        stored.write(self.path, self.text)

    @classmethod
    def read(cls, path: Path) -> "Job":
        return cls(**stored.read(path, "Start the job again with `neuron-hf run`."))
