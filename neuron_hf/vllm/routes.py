"""The two ways in which a server takes a version from the shared folder. Each step is safe to repeat."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from neuron_hf.vllm import store
from neuron_hf.vllm.connection import Connection, Interrupted, Refused, ServerError
from neuron_hf.vllm.store import Version

_SHARE = "Both sides must see it at the same path: set NEURON_HF_VLLM_FOLDER to a shared folder"


class FullRoute:
    """Through our worker extension."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def model_name(self, base: str, version: Version) -> str:
        return base

    def holds(self, version: Version) -> bool:
        """False after a restart."""
        held = self.versions()
        if others := held - {version.name, None}:
            raise ServerError(
                f"The vLLM server holds the weights {sorted(map(str, others))}, and this run's are {version.name}. "
                "Is another run using it? Give each run a server of its own."
            )
        return held == {version.name}

    def versions(self) -> set[str | None]:
        """Of all its workers."""
        answers = self._call("neuron_hf_status")
        if formats := {answer["format"] for answer in answers} - {store.FORMAT}:
            raise ServerError(
                f"The vLLM server's neuron-hf reads weights of format {formats.pop()}, and this one writes format "
                f"{store.FORMAT}. Install the same release on both sides."
            )
        return {answer["version"] for answer in answers}

    def load(self, version: Version) -> None:
        self.overwrite(version)
        reset = self._connection.ask("/reset_prefix_cache", {})
        if isinstance(reset, dict) and not reset.get("success", True):
            raise Interrupted("running requests kept it from dropping the prefix cache of the old weights")

    def overwrite(self, version: Version) -> None:
        """Leaves the prefix cache as it is."""
        for answer in self._call("neuron_hf_load", str(version.folder), version.name):
            if answer.get("unseen"):
                raise Interrupted(f"it could not read {version.folder} ({answer['error']}). {_SHARE}")
            if "error" in answer:
                raise ServerError(
                    f"The vLLM server could not load {version.folder}: {answer['error']}. Does it serve the model "
                    "that is being trained? Restart it before its next use: it may hold a mix of weights."
                )

    def _call(self, method: str, *args: str) -> list[dict[str, Any]]:
        return self._connection.ask("/collective_rpc", {"method": method, "args": args})["results"]


class AdapterRoute:
    """Through vLLM's own LoRA routes. Requests name the version, so a server without it refuses them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def model_name(self, base: str, version: Version) -> str:
        return version.name

    def holds(self, version: Version) -> bool:
        return self._adapters().get(version.name) == version.folder

    def versions(self) -> set[str | None]:
        return set(self._adapters())

    def load(self, version: Version, beside: Collection[Version] = ()) -> None:
        adapters, kept = self._adapters(), {each.name for each in (version, *beside)}
        for name, folder in adapters.items():  # first, since the server may have a single slot
            if name not in kept and name.startswith(store.PREFIX) and folder.parent == version.folder.parent:
                # vLLM answers 500 for an adapter that its engine has evicted, and 404 for one that is gone.
                with contextlib.suppress(Interrupted, Refused):
                    self._connection.ask("/v1/unload_lora_adapter", {"lora_name": name})
        if version.name in adapters:
            return
        try:
            self._connection.ask("/v1/load_lora_adapter", {"lora_name": version.name, "lora_path": str(version.folder)})
        except Refused as refusal:
            if refusal.status == 404:
                raise Interrupted(f"it could not read {version.folder} ({refusal}). {_SHARE}") from refusal
            if not self.holds(version):  # an attempt that we gave up on may have got there in the meantime
                raise

    def _adapters(self) -> dict[str, Path]:
        cards = self._connection.ask("/v1/models")["data"]
        return {card["id"]: Path(card["root"]) for card in cards if card.get("parent")}
