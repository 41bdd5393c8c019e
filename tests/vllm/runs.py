"""Real trainers against the test server."""

import multiprocessing
import pickle
import socket
from pathlib import Path

import peft
import torch
import transformers
import trl
from datasets import Dataset

from neuron_hf import backend
from tests.support import tiny
from tests.vllm.server import Server

STEPS = 4
PROMPTS = [" ".join(tiny.WORDS[start : start + length]) for start, length in enumerate((3, 9, 30, 5) * 2)]
ADAPTERS = {
    "full": lambda: None,
    "lora": lambda: peft.LoraConfig(r=4, lora_alpha=16, lora_dropout=0.1, target_modules="all-linear"),
    "dora": lambda: peft.LoraConfig(r=4, use_dora=True, target_modules=["q_proj", "down_proj"]),
}


class Watch(transformers.TrainerCallback):
    def __init__(self):
        self.programs, self.folders, self.weights = [], [], None

    def on_step_begin(self, args, state, control, model, **_):
        if not hasattr(model, "peft_config") and args.world_size == 1:
            self.weights = {name: weight.detach().cpu() for name, weight in model.named_parameters()}

    def on_step_end(self, args, state, control, **_):
        self.programs.append(backend.counters().programs)
        self.folders.append(sorted(path.name for path in Path(args.output_dir).glob("_vllm_weights/*")))


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def make_trainer(url, kind="GRPO", weights="full", family="qwen3", folder="run", **options):
    def saved(name, seed):
        tiny.make_model(family, layers=1, seed=seed).save_pretrained(Path(folder, name))
        return str(Path(folder, name))

    settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url, "vllm_server_timeout": 60}
    settings |= {"output_dir": f"{folder}/out", "max_steps": STEPS, "learning_rate": 2e-2, "bf16": False}
    settings |= {"per_device_train_batch_size": 4, "max_completion_length": 4, "temperature": 0.7}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    if kind == "Distillation":
        extras = {"teacher_model": saved("teacher", 1)}
    else:
        extras, settings = {"reward_funcs": reward}, settings | {"num_generations": 2}
    data = Dataset.from_dict({"prompt": PROMPTS})
    return getattr(trl, f"{kind}Trainer")(
        model=saved("model", 0),
        args=getattr(trl, f"{kind}Config")(**settings | options),
        train_dataset=data,
        eval_dataset=data.select(range(2)) if "eval_strategy" in options else None,
        processing_class=tiny.make_tokenizer(),
        peft_config=ADAPTERS[weights](),
        **extras,
    )


def make_server(family="qwen3", seed=0, dtype=torch.float32, **settings):
    return Server(tiny.make_model(family, layers=1, seed=seed).to(dtype), **settings)


def train(kind="GRPO", weights="full", family="qwen3", server=None, restart_at=None, **options):
    """What a run and its server saw. The server restarts in the middle of the generation numbered `restart_at`."""
    with make_server(family, **server or {}) as server:

        def restart(route, body):
            if is_rollout(route, body) and sum(is_rollout(*request) for request in server.requests) == restart_at:
                server.restart()

        server.fault = restart
        trainer = make_trainer(server.url, kind, weights, family, **options)
        trainer.add_callback(watch := Watch())
        trainer.train()
    served = dict(server.worker.graph.named_parameters())
    return summary(trainer, watch) | {
        "loads": loads(server),
        "adapters": list(server.adapters),
        "routes": {route for route, _ in server.requests},
        "served_is_trained": watch.weights
        and all(torch.equal(served[name], weight.to(served[name].dtype)) for name, weight in watch.weights.items()),
    }


def summary(trainer, watch):
    logs = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    return {
        "programs": watch.programs,
        "folders": watch.folders,
        "norms": [entry["grad_norm"] for entry in logs],
        "gaps": [entry.get("sampling/sampling_logp_difference/max") for entry in logs],
    }


def is_rollout(route, body):
    return route == "/v1/completions" and body["max_tokens"] > 1


def loads(server):
    """The version in each request to load one."""
    return [
        body["args"][1] if route == "/collective_rpc" else body["lora_name"]
        for route, body in server.requests
        if route == "/v1/load_lora_adapter" or (route == "/collective_rpc" and body["method"] == "neuron_hf_load")
    ]


def on_two_ranks(server, main, *args):
    """Each rank runs `main(rank, port, url, *args)`, which writes its result. Returns those, and the server's loads."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=main, args=(rank, port, server.url, *args)) for rank in range(2)]
    for process in ranks:
        process.start()
    with server:  # only now: a fork does not copy threads
        for process in ranks:
            process.join()
    return [pickle.loads(Path(f"result{rank}").read_bytes()) for rank in range(2)], loads(server)
