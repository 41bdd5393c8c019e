import base64
import multiprocessing
import os
import pickle
import traceback
from pathlib import Path

import pytest
import torch
import transformers

from neuron_hf.vllm import connection
from tests.matrix import parity
from tests.support import processes, tiny
from tests.vllm import async_runs, runs
from tests.vllm.async_runs import STEPS
from tests.vllm.server import DROP

full = pytest.mark.full
GAP = "sampling/sampling_logp_difference/max"


def assert_no_late_compile(run):
    assert run.programs[1] == run.programs[-1] > 0


def assert_matches(ours, stock):
    errors = parity.errors_against(ours, stock)
    assert all(error <= parity.FP32_LIMITS[kind] for kind, error in errors.items()), errors


CELLS = {
    "plain": {},
    "LoRA": {"weights": "lora", "gradient_accumulation_steps": 2},
    "merged DoRA": {"weights": "dora"},
    "clipped": {"score_centering": False, "token_budget": None, "max_steps": 3},
    "windows and caps": {"family": "gemma2"},
    "experts": {"family": "qwen3_moe"},
    "rows": {"hooked": True},
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name == "plain" else full) for name in CELLS])
def test_given_rollouts_give_stocks_numbers(name):
    ours, output = processes.call(processes.NEURON, async_runs.on_given_rollouts, **CELLS[name])
    assert_matches(ours, processes.call(processes.CPU, async_runs.on_given_rollouts, **CELLS[name]).value)
    assert_no_late_compile(ours)
    assert len(set(ours.loads)) == len(ours.logs) + 1
    assert "takes the fixed path" in output and "beyond the plan" not in output
    assert ("row layout" in output) == (name == "rows")


@full
def test_trls_defaults_of_bf16_adamw_and_counting_epochs():
    options = {"bf16": True, "optim": "adamw_torch_fused", "learning_rate": 1e-3, "max_steps": -1}
    run = processes.call(processes.NEURON, async_runs.on_given_rollouts, "qwen3_moe", num_train_epochs=2, **options)
    groups = [entry["batch/groups_per_step"] for entry in run.value.logs]
    assert sum(groups[:-1]) < 2 * len(runs.PROMPTS) <= sum(groups)
    assert_no_late_compile(run.value)


def assert_overlapped(run):
    """The first samples come from the trainer's own weights, and later ones from weights that it has moved past."""
    assert len(run.logs) == STEPS and run.logs[0][GAP] < 1e-4 < max(entry[GAP] for entry in run.logs)
    assert max(entry["sample/staleness_max"] for entry in run.logs) == 1
    assert len({salt for _, salt in run.asked}) > 2
    assert_no_late_compile(run)


@full
def test_full_weights_reach_a_server_that_is_generating():
    run, output = processes.call(processes.NEURON, async_runs.with_its_rollout_process, login="me:made-up%2F1@")
    assert_overlapped(run)
    assert run.paused == [True] * (STEPS + 1) and run.folders == run.loads[-1:]
    assert run.routes.count("/reset_prefix_cache") == 1  # later, running requests would block it
    assert run.logins == {"Basic " + base64.b64encode(b"me:made-up/1").decode()}
    assert "made-up" not in run.arguments + output and "terminating" not in output


@full
def test_an_adapter_stays_loaded_while_a_request_may_name_it():
    server = {"lora_config": {"max_loras": 3}, "model_config": {"return_sampling_mask": True}}
    run = processes.call(processes.NEURON, async_runs.with_its_rollout_process, "lora", server=server, top_k=20).value
    assert_overlapped(run)
    assert all(name in run.loads and name.endswith(salt) for name, salt in run.asked)
    assert run.adapters == run.loads[-3:] and run.folders == run.loads[-4:]
    assert "/inference/v1/generate" in run.routes


def error_of(function):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        function()
    return str(caught.value)


def errors_at_construction():
    connection.FIRST_PAUSE = 0.005

    def error(weights="full", fault=None, **settings):
        with async_runs.make_server(**settings) as server:
            server.fault = lambda route, body: fault
            return error_of(lambda: async_runs.make_trainer(server.url, weights, vllm_server_timeout=0.2))

    bare = {"parallel_config": {"worker_extension_cls": ""}}
    raw = {"model_config": {"logprobs_mode": "raw_logprobs"}}
    return error(fault=DROP), error(**bare), error("lora", lora_config={"max_loras": 2}, **bare), error(**raw)


def test_a_missing_or_unfit_server_is_refused_at_construction():
    missing, bare, few_slots, raw = processes.call(processes.NEURON, errors_at_construction).value
    assert "has been down for 0.2 s" in missing
    assert "--worker-extension-cls" in bare
    assert "--max-loras 3" in few_slots
    assert "--logprobs-mode processed_logprobs" in raw


def after_a_fault(weights, fault, is_starved):
    """It strikes after step 1. A starved trainer meets it while it waits for samples, and any other at its sync."""
    connection.FIRST_PAUSE = 0.005

    class Strike(transformers.TrainerCallback):
        def on_log(self, *args, **kwargs):
            if fault == "restart":
                server.restart()
            else:
                server.fault = lambda route, body: DROP
            if is_starved:
                trainer.rollout_queue.queue.clear()
                trainer._rollout_dataset.poll_interval_s = 0.01

    with async_runs.make_server() as server:
        trainer = async_runs.give_rollouts(async_runs.make_trainer(server.url, weights, vllm_server_timeout=3))
        trainer.add_callback(Strike())
        return error_of(trainer.train), trainer.state.global_step


@full
@pytest.mark.parametrize(("weights", "is_starved"), [("full", False), ("lora", True)])
@pytest.mark.parametrize(("fault", "message"), [("restart", "it has restarted"), ("death", "has been down for 3 s")])
def test_a_lost_server_stops_the_run(weights, is_starved, fault, message):
    error, step = processes.call(processes.NEURON, after_a_fault, weights, fault, is_starved).value
    assert message in error and step == (1 if is_starved else 2)


def processes_left_by_a_dead_server():
    connection.FIRST_PAUSE = 0.005
    with async_runs.make_server() as server:
        server.fault = lambda route, body: DROP if len(runs.loads(server)) > 2 else None
        trainer = async_runs.make_trainer(server.url, max_concurrent_rollouts=6, vllm_server_timeout=3)
        return error_of(trainer.train), multiprocessing.active_children()


@full
def test_a_dead_server_leaves_no_process():
    error, left = processes.call(processes.NEURON, processes_left_by_a_dead_server).value
    assert "has been down" in error and left == []


def device_of_the_rollout_process():
    from accelerate import PartialState

    async_runs.upstream._scrub_child_env()
    return PartialState().device.type, torch.neuron.is_initialized()


def test_the_rollout_process_claims_no_core():
    assert processes.call(processes.NEURON, device_of_the_rollout_process).value == ("cpu", False)


def resumed():
    with async_runs.make_server() as server:
        for steps, checkpoint in ((2, None), (3, "run/out/checkpoint-2")):
            trainer = async_runs.make_trainer(server.url, "lora", max_steps=steps, save_strategy="steps", save_steps=2)
            async_runs.train(async_runs.give_rollouts(trainer), resume_from_checkpoint=checkpoint)
    return runs.loads(server), list(server.adapters)


@full
def test_a_resumed_run_names_its_adapters_as_its_rollout_process_will():
    loads, adapters = processes.call(processes.NEURON, resumed).value
    assert [name.rpartition("-")[2] for name in loads] == ["v1", "v2", "v3", "v4", "v5"]
    assert adapters == loads[-2:]


def log_probs_of_a_hybrid():
    """Stock's tree of convolutions needs Triton, so the oracle is each sample alone."""
    with async_runs.make_server("lfm2") as server:
        trainer = async_runs.make_trainer(server.url, max_steps=1, temperature=0.7)
        async_runs.give_rollouts(trainer)
        model = tiny.make_model("lfm2")
        for sample in trainer.rollout_queue.queue:
            ids = torch.tensor(sample.input_ids)
            scores = (model(ids[None]).logits[0] / 0.7).log_softmax(1).roll(1, 0)
            sample.old_log_probs = scores[range(len(ids)), ids].detach().numpy()
        return async_runs.train(trainer).logs[0][GAP]


@full
def test_a_convolution_does_not_run_across_samples():
    assert processes.call(processes.NEURON, log_probs_of_a_hybrid).value < 1e-4


def _rank(rank, port, url, options):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_ADDR="127.0.0.1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        result = async_runs.train(async_runs.give_rollouts(async_runs.make_trainer(url, **options)))
    except Exception:
        result = traceback.format_exc()
    Path(f"result{rank}").write_bytes(pickle.dumps(result))


def on_two_ranks(**options):
    server = async_runs.make_server()
    return runs.on_two_ranks(server, _rank, options)


@full
@pytest.mark.parametrize("weights", ["full", "lora"])
def test_two_ranks_replicated_and_sharded_agree(weights):
    """In fp32, the check after each sync would refuse weights that were not gathered whole."""
    curves = []
    for layout in ({}, {"fsdp": True}):
        ranks, loads = processes.call(processes.NEURON, on_two_ranks, weights=weights, **layout).value
        assert len(loads) == STEPS + 1
        for run in ranks:
            assert not isinstance(run, str), run
            assert_no_late_compile(run)
        curves.append([entry[name] for entry in ranks[0].logs for name in ("loss", "grad_norm")])
    assert curves[0] == pytest.approx(curves[1], abs=1e-4, rel=1e-4)
