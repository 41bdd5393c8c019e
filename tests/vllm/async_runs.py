"""The real `AsyncGRPOTrainer`: with its rollout process against the test server, or with its rollouts given."""

import queue
import types
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import torch
import transformers
import trl
from datasets import Dataset
from trl.trainer import async_grpo_trainer as upstream

from neuron_hf import backend
from tests.support import tiny
from tests.vllm import runs
from tests.vllm.server import MAX_MODEL_LEN

STEPS = 4
MODEL = "run/model"
ADAPTERS = runs.ADAPTERS | {"lora": lambda: peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear")}


class Watch(transformers.TrainerCallback):
    def __init__(self):
        self.programs, self.gradients = [], None

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if self.gradients is None and not args.fsdp:
            self.gradients = flat(weight.grad for weight in model.parameters() if weight.requires_grad)

    def on_step_end(self, args, state, control, **_):
        self.programs.append(backend.counters().programs if args.device.type == backend.DEVICE else 0)


def flat(tensors):
    return np.concatenate([tensor.detach().cpu().numpy().ravel() for tensor in tensors])


def make_server(family="qwen3", **settings):
    """TRL asks for the model by the name that the trainer loaded it from."""
    model = tiny.make_model(family)
    model.save_pretrained(MODEL)
    return runs.Server(model, name=MODEL, **settings)


def make_trainer(url, weights="full", **options):
    settings = {"vllm_server_base_url": url, "vllm_server_timeout": 20, "output_dir": "run/out", "max_steps": STEPS}
    settings |= {"num_generations": 3, "max_completion_length": 6, "temperature": 0.7, "token_budget": 96}
    settings |= {"optim": "sgd", "learning_rate": 0.05, "bf16": False, "max_staleness": 1}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return trl.AsyncGRPOTrainer(
        model=MODEL,
        args=trl.AsyncGRPOConfig(**settings | options),
        reward_funcs=runs.reward,
        train_dataset=Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in runs.PROMPTS]}),
        processing_class=tiny.make_tokenizer(),
        peft_config=ADAPTERS[weights](),
    )


def train(trainer, **options):
    trainer.add_callback(watch := Watch())
    trainer.train(**options)
    logs = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    steady = [{name: x for name, x in entry.items() if not name.startswith("perf/")} for entry in logs]
    return types.SimpleNamespace(logs=steady, programs=watch.programs, gradients=watch.gradients, predictions=None)


@torch.no_grad()
def given_samples(groups):
    """Groups that share a prompt, some of whose completions also share their starts, or end inside another."""
    model, draws = transformers.AutoModelForCausalLM.from_pretrained(MODEL), np.random.default_rng(0)
    for group in range(groups):
        prompt, stem = draws.integers(5, tiny.VOCABULARY, draws.integers(2, 33)), draws.integers(5, tiny.VOCABULARY, 6)
        for kept, more in ((6, 0), (3, 0), (4, 2), (0, draws.integers(1, 7))):
            ids = np.concatenate([prompt, stem[:kept], draws.integers(5, tiny.VOCABULARY, more)])
            scores = (model(torch.tensor(ids)[None]).logits[0] / 0.7).log_softmax(1).roll(1, 0)
            scores += torch.from_numpy(draws.normal(0, 0.1, scores.shape))
            top = scores.topk(3)
            yield upstream.RolloutSample(
                prompt=[],
                completion=[],
                input_ids=ids,
                completion_mask=(np.arange(len(ids)) >= len(prompt)).astype(int),
                old_log_probs=scores[range(len(ids)), ids].numpy(),
                sampling_mask=np.zeros(0, int),
                sampling_mask_counts=np.zeros(len(ids), int),
                sampler_ids=top.indices.numpy(),
                sampler_log_probs=top.values.numpy(),
                advantage=float(draws.normal()),
                model_version=STEPS + 1,  # never too stale
                group_id=group,
                metrics={},
            )


def give_rollouts(trainer):
    if trainer.rollout_worker is not None:
        trainer.rollout_worker.start = lambda: None
        trainer.rollout_queue = queue.Queue()
        for sample in given_samples(groups=(trainer.args.token_budget or MAX_MODEL_LEN) // 3):
            trainer.rollout_queue.put(sample)
    return trainer


def plain_varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, window_size, softcap=None, **_):
    """What FlashAttention computes: causal, with each run of queries aligned to the end of its keys."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1).split(cu_seqlens_k.diff().tolist()) for x in (k, v))
    outputs = []
    for queries, keys, values in zip(q.split(cu_seqlens_q.diff().tolist()), k, v, strict=True):
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * softmax_scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        back = torch.arange(len(keys))[-len(queries) :, None] - torch.arange(len(keys))
        hidden = (back < 0) | (back > (window_size[0] if window_size[0] >= 0 else len(keys)))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), values))
    return torch.cat(outputs)


def on_given_rollouts(family="qwen3", weights="full", hooked=False, **options):
    """On the CPU this is stock's trainer and tree attention, with stand-ins for the three things that need a GPU."""
    if not backend.available():
        upstream._flash_attn = lambda: types.SimpleNamespace(flash_attn_varlen_func=plain_varlen_attention)
        upstream.get_peak_flops_per_device = lambda *_: None
        upstream.WeightTransferClient = mock.Mock()
        upstream.select_adapter_sync = lambda *_: False
    with make_server(family) as server:
        trainer = give_rollouts(make_trainer(server.url, weights, **options))
        if hooked:
            trainer.model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * 1.0)
        trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        before = flat(trained)
        run = train(trainer)
    run.change, run.loads = flat(trained) - before, runs.loads(server)
    return run


def with_its_rollout_process(weights="full", login="", server=None, **options):
    """The run, and what the server saw: for each load whether it was paused, and for each rollout its version."""
    paused, asked = [], []

    def note(route, body):
        if route == "/collective_rpc" and body["method"] == "neuron_hf_load":
            paused.append(not served.unpaused.is_set())
        elif body and body.get("cache_salt", "").startswith("v"):
            asked.append((body["model"], body["cache_salt"]))

    with make_server(**server or {}) as served:
        served.fault = note
        trainer = make_trainer(served.url.replace("//", f"//{login}"), weights, max_concurrent_rollouts=6, **options)
        run = train(trainer)
    run.loads, run.paused, run.asked, run.logins = runs.loads(served), paused, asked, served.logins
    run.adapters, run.routes = list(served.adapters), [route for route, _ in served.requests]
    run.folders = sorted(path.name for path in Path("run/out/_vllm_weights").iterdir())
    run.arguments = trainer.args.to_json_string()
    return run
