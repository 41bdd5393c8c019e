"""Versions of the weights in a folder that the trainer and the server share."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

FORMAT = 1
MANIFEST = "neuron_hf.json"
FULL_WEIGHTS = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
PREFIX = "neuron-hf-"


class Version(NamedTuple):
    name: str  # never used twice, so neither a cache nor a resumed run can take one version for another
    folder: Path
    size: int  # in bytes


class Store:
    """The writer's side. It owns everything in `folder` whose name starts with PREFIX."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.run = PREFIX + uuid.uuid4().hex[:8]  # the start of each version's name
        self._count = 0
        self._owner = os.getpid()

    def publish(
        self, tensors: Mapping[str, torch.Tensor], adapter_config: dict[str, object] | None = None, label: str = ""
    ) -> Version:
        """A version's folder is complete from the moment that it exists. A `label` stands for its number."""
        self._count += 1
        name = f"{self.run}-{label or f'{self._count:06}'}"
        draft = self.folder / f"{name}.partial"
        try:
            draft.mkdir(parents=True)
            weights = draft / (FULL_WEIGHTS if adapter_config is None else ADAPTER_WEIGHTS)
            save_file(dict(tensors), weights, metadata={"format": "pt"})
            if adapter_config is not None:
                (draft / ADAPTER_CONFIG).write_text(json.dumps(adapter_config))
            sizes = {file.name: file.stat().st_size for file in draft.iterdir()}
            (draft / MANIFEST).write_text(json.dumps({"format": FORMAT, "version": name, "files": sizes}))
            shutil.copymode(draft / MANIFEST, weights)  # safetensors ignores the umask; the server may be another user
            draft.rename(self.folder / name)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise OSError(
                f"Could not write the weights for vLLM to {self.folder} ({error}). Set NEURON_HF_VLLM_FOLDER to a "
                "folder that the server can read, with room for two copies of them."
            ) from error
        return Version(name, self.folder / name, sum(sizes.values()))

    def keep_only(self, *versions: Version) -> None:
        """Whatever a killed run left behind goes too."""
        for path in self.folder.glob(f"{PREFIX}*"):
            if all(path != version.folder for version in versions):
                shutil.rmtree(path, ignore_errors=True)  # NFS refuses while a file is open; the next call gets it

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        for path in self.folder.glob(f"{self.run}-*"):
            shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()


def folder_for(output_dir: str, shared: str | None) -> Path:
    """The underscore keeps it out of `push_to_hub`, and the digest keeps runs that share a folder apart."""
    if not shared:
        return Path(output_dir, "_vllm_weights")
    digest = hashlib.sha256(str(Path(output_dir).resolve()).encode()).hexdigest()[:12]
    return Path(shared, f"_vllm_weights-{digest}").expanduser()


def check(folder: Path, name: str) -> None:
    """The reader's side. FileNotFoundError may pass, as a network file system catches up; ValueError will not."""
    manifest = json.loads((folder / MANIFEST).read_text())
    if manifest.get("format") != FORMAT:
        raise ValueError(
            f"{folder} has format {manifest.get('format')}, and the server's neuron-hf reads format {FORMAT}. "
            "Install the same release on both sides."
        )
    if manifest["version"] != name:
        raise ValueError(f"{folder} holds {manifest['version']}, not {name}")
    for file, size in manifest["files"].items():
        if (found := (folder / file).stat().st_size) != size:
            raise FileNotFoundError(f"{folder / file} has {found} of its {size} bytes")
