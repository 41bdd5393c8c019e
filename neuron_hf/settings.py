"""Every environment variable that neuron-hf reads. Imported inside `import torch`, so it stays light."""

import os

VARIABLES = {
    "NEURON_HF_EMULATE": "`1` provides the `neuron` device by emulation.",
    "NEURON_HF_EMULATE_MEMORY_GIB": "The memory of an emulated core, 24 by default. Fractions are allowed.",
    "NEURON_HF_EMULATE_COMPILER": "`xla` also compiles and runs each emulated graph with XLA, and compares.",
    "NEURON_HF_EMULATE_FAULT": "Makes a graph or the flash kernel fail on the emulator, as in `flash:backward`.",
    "NEURON_HF_VLLM_FOLDER": "Where weights go on their way to a vLLM server. By default, under `output_dir`.",
    "NEURON_HF_HEAD": "`torch`, or `nki` for the NKI kernels of the LM head. By default, what `verify` recorded.",
    "NEURON_HF_RECOMPUTE": "`1` recomputes every checkpointed layer. By default, only those that do not fit are.",
    "NEURON_HF_EP_SIZE": "Over how many of its FSDP2 ranks a model's experts are spread. By default, 1.",
    "NEURON_HF_CACHE_DIR": "The folder of the compile cache. By default, `~/.cache/neuron-hf/compiled`.",
    "NEURON_HF_STRICT": "`1` ends a run at a late compile, which otherwise warns.",
    "NEURON_HF_RESUME": "`any` resumes another job's checkpoint. Recipes and `neuron-hf run` set `same-job`.",
    "NEURON_HF_PROFILE_STEPS": "A step, or a range such as `10-12`, to profile into a trace.",
    "NEURON_HF_PROFILE_FOLDER": "Where traces go. By default, `profile` under `output_dir`.",
    "NEURON_HF_DISABLE": "`1` turns all adapters off and leaves the device; names, with commas, turn off those.",
}

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("", "0", "false", "no", "off")


def text(name: str, default: str = "") -> str:
    if name not in VARIABLES:
        raise KeyError(f"{name} is not declared in neuron_hf.settings.VARIABLES")
    return os.environ.get(name, "").strip() or default


def flag(name: str) -> bool:
    value = text(name)
    if value.lower() not in _TRUE + _FALSE:
        raise ValueError(f"{name}={value!r} is not understood. Set it to 1 or 0.")
    return value.lower() in _TRUE


def disabled_adapters(known: set[str]) -> set[str]:
    value = text("NEURON_HF_DISABLE")
    if value.lower() in _TRUE + _FALSE:
        return set(known) if value.lower() in _TRUE else set()
    names = {name.strip() for name in value.split(",")} - {""}
    if unknown := sorted(names - known):
        raise ValueError(f"NEURON_HF_DISABLE names no adapter with {unknown}. Use 1, or some of {sorted(known)}.")
    return names
