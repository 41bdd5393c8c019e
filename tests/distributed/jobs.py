"""A TRL script on several ranks, laid out as `accelerate launch` would have it, and its oracle on one CPU process."""

import dataclasses
import faulthandler
import multiprocessing
import os
import pickle
import random
import socket
import sys
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peft
import torch
import transformers

from tests.matrix import cell as cells
from tests.matrix import parity, record
from tests.support import processes, tiny

GLOBAL_BATCH = 8


class Layout(NamedTuple):
    replicas: int = 1
    shards: int = 1
    tp_size: int = 1
    cp_size: int = 1
    ep_size: int = 1

    @property
    def group(self):
        return self.tp_size * self.cp_size

    @property
    def ranks(self):
        return self.replicas * self.shards * self.group

    @property
    def variables(self):
        if self.shards == self.group == 1:
            return {}
        fsdp = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
        fsdp |= {"FSDP_RESHARD_AFTER_FORWARD": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
        fsdp |= {"NEURON_HF_EP_SIZE": str(self.ep_size)}
        sizes = zip(("DP_REPLICATE", "DP_SHARD", "TP", "CP"), self, strict=False)
        named = {f"PARALLELISM_CONFIG_{name}_SIZE": str(size) for name, size in sizes}
        return fsdp if self.shards == self.ranks else fsdp | named | {"ACCELERATE_USE_PARALLELISM_CONFIG": "true"}


def on_ranks(count, variables, function, *args, **kwargs):
    """Each rank's value, and all their output. They share a folder, and the first to fail ends the others."""
    return processes.call(processes.NEURON, fork_ranks, count, variables, function, *args, **kwargs)


def fork_ranks(count, variables, function, *args, **kwargs):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}

    home = Path.cwd()

    def main(rank):
        faulthandler.dump_traceback_later(processes.SECONDS_A_CALL * 3 // 4, exit=True)
        os.environ.update(variables | meeting, RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        (home / f"value-{rank}").write_bytes(pickle.dumps(function(*args, **kwargs)))

    running = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(count)]
    for process in running:
        process.start()
    while running:
        wait([process.sentinel for process in running])
        if any(process.exitcode for process in running):
            for process in running:
                process.kill()
            sys.exit("a rank failed")
        running = [process for process in running if process.exitcode is None]
    return [pickle.loads((home / f"value-{rank}").read_bytes()) for rank in range(count)]


def give_completions(trainer, tp_size):
    """A completion depends on the step and on its row in the global batch, so every layout trains on the same."""
    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    real, first = model.generate, trainer.args.process_index // tp_size
    trainer.sampled = []

    def generate(input_ids, **options):
        if model.device.type != "cpu":
            with torch.random.fork_rng(devices=[]):
                trainer.sampled.append(real(input_ids=input_ids, **options).tolist())
        limit, rows = options["generation_config"].max_new_tokens, []
        for row in range(first * len(input_ids), (first + 1) * len(input_ids)):
            rng = random.Random(1000 * trainer.state.global_step + row)
            tokens = [rng.randrange(5, tiny.VOCABULARY) for _ in range(rng.randint(1, limit + 2))]
            rows.append([*tokens, tiny.EOS, *[tiny.PAD] * limit][:limit])
        return torch.cat([input_ids.cpu(), torch.tensor(rows)], 1).to(input_ids.device)

    model.generate = generate


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


class Recorder(record.Recorder):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if self.gradients is None:
            self.gradients = record.flatten(whole(x.grad) for x in model.parameters() if x.grad is not None)


def build(cell, layout, rows=24, evaluated_rows=None):
    """Each rank saves the same tiny models for itself, and all write their results to one folder."""
    out = Path("out").resolve()
    os.chdir(_made(f"rank-{os.environ.get('RANK', 0)}"))
    batch = GLOBAL_BATCH // (layout.replicas * layout.shards)
    config = {"output_dir": str(out), "max_steps": 4, "eval_steps": 4, "save_steps": 4}
    config |= {"per_device_train_batch_size": batch, "per_device_eval_batch_size": batch}

    def customise(arguments):
        arguments["train_dataset"] = cells.make_rows(cell, rows, seed=0)
        generates = cell.trainer in cells.GENERATING
        arguments["eval_dataset"] = cells.make_rows(cell, evaluated_rows or (8 if generates else 11), seed=1)
        if cell.customise:
            cell.customise(arguments)

    trainer = cells.build(dataclasses.replace(cell, config=config | cell.config, customise=customise))
    if cell.trainer in cells.GENERATING:
        give_completions(trainer, layout.group)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _made(folder):
    Path(folder).mkdir(exist_ok=True)
    return folder


def saved_weights(cell, folder):
    """As plain Transformers and PEFT load them."""
    auto = transformers.AutoModelForSequenceClassification if cell.trainer == "Reward" else None
    with_adapter = Path(folder, "adapter_config.json").exists()
    model = (auto or transformers.AutoModelForCausalLM).from_pretrained("model" if with_adapter else folder)
    assert model.config.architectures == [type(model).__name__]
    if getattr(model, "is_quantized", False):
        model.dequantize()
    if with_adapter:
        model = peft.PeftModel.from_pretrained(model, folder)
    return record.flatten(model.parameters())


def train(cell, layout, resume=None, **options):
    trainer = build(cell, layout, **options)
    recorder = Recorder()
    trainer.add_callback(recorder)
    trainer.save_model(f"{trainer.args.output_dir}/before")
    trainer.train(resume_from_checkpoint=resume and f"{trainer.args.output_dir}/{resume}")
    trainer.save_model(f"{trainer.args.output_dir}/after")
    last, device = record.counters(), trainer.args.device.type
    late = last.programs and recorder.settled and last.programs - recorder.settled.programs
    change = np.zeros(1)
    if trainer.args.process_index == 0:
        os.environ.pop("ACCELERATE_USE_FSDP", None)
        before, after = (saved_weights(cell, f"{trainer.args.output_dir}/{name}") for name in ("before", "after"))
        change = after - before
    logs = trainer.state.log_history
    result = record.Record(device, logs, recorder.gradients, change, None, last.programs, late, last.fallbacks)
    return result, getattr(trainer, "sampled", None)


def errors(cell, layout, by_accelerate=True, **options):
    """Against stock TRL in one CPU process, with each rank's record and all their output."""
    ranks, output = on_ranks(layout.ranks, layout.variables if by_accelerate else {}, train, cell, layout, **options)
    stock, _ = processes.call(processes.CPU, train, cell, Layout(), **options).value
    for run in (ranks[0][0], stock):  # each rank pads to its own longest row, as on GPUs, and this counts padding
        run.logs = [{name: value for name, value in log.items() if name != "total_flos"} for log in run.logs]
    found = parity.errors_against(ranks[0][0], stock)
    return found, parity.metric_errors(ranks[0][0], stock), ranks, output
