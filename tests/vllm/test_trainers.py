import base64
import importlib.util
import os
import pickle
import traceback
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import ParallelismConfig

from tests.support import processes, releases
from tests.vllm import runs
from tests.vllm.server import Refusal

full = pytest.mark.full


def train(*args, env=processes.NEURON, **options):
    return processes.call(env, runs.train, *args, **options)


def assert_on_policy(run, tolerance=1e-4):
    """TRL's own measure: the largest gap between the sampler's and the trainer's log-prob of a sampled token."""
    assert len(run["gaps"]) == runs.STEPS and max(run["gaps"]) < tolerance
    assert min(run["norms"]) > 0


def assert_no_late_compile(run):
    assert run["programs"][1] == run["programs"][-1] > 0


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("GRPO", "full"),
        ("RLOO", "lora"),
        ("Distillation", "full"),
        pytest.param("GRPO", "lora", marks=full),
        pytest.param("RLOO", "full", marks=full),
        pytest.param("Distillation", "lora", marks=full),
    ],
)
def test_each_step_samples_from_its_own_weights_even_across_a_restart(kind, weights):
    run, output = train(kind, weights, restart_at=3, **({"disable_dropout": True} if kind == "GRPO" else {}))
    first, second, third, again, fourth = run["loads"]
    assert third == again and len({first, second, third, fourth}) == runs.STEPS
    assert run["folders"] == [[first], [second], [third], [fourth]]
    assert "takes the fixed path" in output and "Loading it again" in output and "biases" not in output
    assert_no_late_compile(run)
    if weights == "lora":
        assert run["adapters"] == [fourth]
    else:
        assert run["served_is_trained"]
    if kind == "GRPO":
        assert_on_policy(run)


@full
def test_an_adapter_that_vllm_lacks_is_merged():
    run, output = train("GRPO", "dora", server={"style": "core"})
    assert "merged into the weights" in output and "DoRA" in output and not run["adapters"]
    assert_on_policy(run)
    assert_no_late_compile(run)


@full
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "llama", "gemma2", "gpt2"])
def test_families(family):
    run = train(family=family).value
    assert run["served_is_trained"]
    assert_on_policy(run)
    assert_no_late_compile(run)


@full
@pytest.mark.parametrize("weights", ["full", "lora"])
def test_bf16_on_both_sides_passes_the_check(weights):
    options = {"bf16": True, "eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 2}
    run = train("RLOO", weights, server={"dtype": torch.bfloat16}, **options).value
    assert len(run["loads"]) == runs.STEPS + 1  # the last is for the evaluation after the last step
    assert_no_late_compile(run)


@full
def test_the_candidate_sets_of_top_k_come_from_a_server_that_offers_them():
    run = train(server={"model_config": {"return_sampling_mask": True}}, top_k=5).value
    assert "/inference/v1/generate" in run["routes"]
    assert_on_policy(run)
    assert_no_late_compile(run)


@full
def test_off_the_fixed_path():
    run, output = train(env=processes.NEURON | {"NEURON_HF_DISABLE": "fixed_path"})
    assert "takes the fixed path" not in output
    assert_on_policy(run)


@full
@pytest.mark.parametrize("release", releases.OLD_TRL)
@pytest.mark.parametrize(("kind", "weights"), [("GRPO", "full"), ("RLOO", "lora"), ("Distillation", "dora")])
def test_old_releases(release, kind, weights):
    run = train(kind, weights, env=processes.NEURON | releases.env(release)).value
    assert len(set(run["loads"])) == runs.STEPS
    if kind == "GRPO":
        assert_on_policy(run)


def train_on_a_wrong_base_model():
    runs.train("RLOO", "lora", server={"seed": 1})


def train_on_a_server_that_only_says_it_loads():
    with runs.make_server(style="core") as server:
        server.worker.reload_weights = lambda weights_iterator: None
        trainer = runs.make_trainer(server.url)
        with pytest.raises(RuntimeError, match="does not run the trainer's policy"):
            trainer.train()
        return trainer.state.global_step


@full
def test_a_wrong_server_is_an_error():
    with pytest.raises(processes.CallFailed, match="does not run the trainer's policy"):
        processes.call(processes.NEURON, train_on_a_wrong_base_model)


def test_a_stale_server_is_an_error_once_the_weights_have_moved():
    assert processes.call(processes.NEURON, train_on_a_server_that_only_says_it_loads).value == 1


def errors_at_construction():
    def error(weights="full", **settings):
        with runs.make_server(**settings) as server, pytest.raises((RuntimeError, ImportError)) as caught:
            runs.make_trainer(server.url, weights=weights)
        return str(caught.value)

    bare = {"parallel_config": {"worker_extension_cls": ""}}
    with runs.make_server() as server, pytest.raises(ImportError) as on_cpu:
        runs.make_trainer(server.url, use_cpu=True)
    return error(**bare), error("lora", lora_config=None, **bare), str(on_cpu.value)


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="expects TRL to miss vLLM")
def test_an_unfit_server_is_refused_at_construction_and_a_cpu_run_is_left_alone():
    weights, adapter, on_cpu = processes.call(processes.NEURON, errors_at_construction).value
    assert "--worker-extension-cls neuron_hf.vllm.worker.WorkerExtension" in weights
    assert "--enable-lora" in adapter
    assert "vLLM is not available" in on_cpu


def errors_from_biased_servers():
    def error(kind, server, **options):
        with runs.make_server(**server) as running:
            try:
                runs.make_trainer(running.url, kind, **options)
            except RuntimeError as refusal:
                return str(refusal)
        return ""

    cut = {"additional_config": {"neuron_config": {"on_device_sampling_config": {"max_top_k": 64}}}}
    raw = {"model_config": {"logprobs_mode": "raw_logprobs"}}
    uncorrected = {"vllm_importance_sampling_correction": False}
    return (
        [error(kind, cut) for kind in ("GRPO", "RLOO", "Distillation")],
        [error("GRPO", raw), error("GRPO", raw, off_policy_mask_threshold=0.5, **uncorrected)],
        [error("GRPO", cut, top_k=64), error("RLOO", raw), error("GRPO", raw, temperature=1.0)],
    )


def test_a_server_that_would_change_the_distribution_is_refused_at_construction():
    cut, raw, unchanged = processes.call(processes.NEURON, errors_from_biased_servers).value
    assert all("likeliest 64 tokens" in error for error in cut), cut
    assert all("--logprobs-mode processed_logprobs" in error for error in raw), raw
    assert unchanged == ["", "", ""]


def run_with_a_password(login, setting):
    """The logins that the server got, and all that was stored or raised. The server fails in the second step."""

    def fault(route, body):
        if runs.is_rollout(route, body) and len(runs.loads(server)) > 1:
            server.fault = lambda route, body: refuse(403)
            refuse(503)

    def refuse(status):
        raise Refusal(status, "not today")

    with runs.make_server() as server:
        server.fault = fault
        url, options = server.url.replace("//", f"//{login}@"), {"save_strategy": "steps", "save_steps": 1}
        if setting == "host":
            options |= {"vllm_server_host": f"{login}@127.0.0.1", "vllm_server_port": int(url.rpartition(":")[2])}
        shown = ""
        try:
            trainer = runs.make_trainer(url if setting == "url" else None, vllm_server_timeout=5, **options)
            shown = repr(trainer.args) + trainer.args.to_json_string()
            trainer.train()
        except RuntimeError:
            shown += traceback.format_exc()
    files = {path.name: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    return server.logins, shown, files


@pytest.mark.parametrize("setting", ["url", pytest.param("host", marks=full)])
def test_a_password_reaches_the_server_and_nothing_else(setting):
    (logins, shown, files), output = processes.call(processes.NEURON, run_with_a_password, "me:made-up%2F1", setting)
    assert "made-up" not in shown + output
    assert "status 403" in shown and "Attempt 2" in output and "training_args.bin" in files
    assert [name for name, content in files.items() if b"made-up" in content] == []
    assert logins == {"Basic " + base64.b64encode(b"me:made-up/1").decode()}


def folders_of_two_runs():
    os.environ["NEURON_HF_VLLM_FOLDER"] = "shared"
    for name in ("one", "two"):
        with runs.make_server() as server:
            runs.make_trainer(server.url, folder=name).vllm_generation.sync_weights()
    return [str(path.parent) for path in Path().rglob("neuron-hf-*")]


@full
def test_runs_that_share_a_chosen_folder_keep_apart():
    folders = processes.call(processes.NEURON, folders_of_two_runs).value
    assert len(set(folders)) == 2 and all(folder.startswith("shared/") for folder in folders)


def train_and_report(trainer):
    trainer.add_callback(watch := runs.Watch())
    trainer.train()
    return runs.summary(trainer, watch) | {"has_client": hasattr(trainer.vllm_generation, "vllm_client")}


TP = ParallelismConfig(tp_size=2)


def move_the_shards_and_sync(trainer):
    class Sync(transformers.TrainerCallback):
        @torch.no_grad()
        def on_train_begin(self, *args, **kwargs):  # by now the model is sharded
            for weight in trainer.model.parameters():
                if weight.requires_grad and hasattr(weight, "to_local"):
                    weight.to_local().add_(0.05 * (1 + trainer.args.process_index))
                elif weight.requires_grad:
                    weight.add_(0.05)
            trainer.vllm_generation.sync_weights()
            raise InterruptedError

    trainer.add_callback(Sync())
    with pytest.raises(InterruptedError):
        trainer.train()


def _rank(rank, port, url, job, options):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_ADDR="127.0.0.1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        result = job(runs.make_trainer(url, folder=f"rank{rank}", disable_dropout=True, **options))
    except RuntimeError:
        result = traceback.format_exc()
    Path(f"result{rank}").write_bytes(pickle.dumps(result))


def on_two_ranks(job=train_and_report, refuses=False, **options):
    def fault(route, body):
        if refuses and route == "/reset_prefix_cache":
            raise Refusal(403, "not today")
        if runs.is_rollout(route, body) and sum(runs.is_rollout(*request) for request in server.requests) == 3:
            server.restart()

    server = runs.make_server()
    server.fault = fault
    return runs.on_two_ranks(server, _rank, job, options)


@full
@pytest.mark.parametrize("weights", ["full", "lora"])
def test_two_ranks(weights):
    (main, other), loads = processes.call(processes.NEURON, on_two_ranks, weights=weights).value
    assert isinstance(main, dict), main
    assert (main["has_client"], other["has_client"]) == (True, False)
    assert len(loads) == runs.STEPS + 1 and not any(other["folders"])
    for run in (main, other):
        assert_on_policy(run)
        assert_no_late_compile(run)


@full
@pytest.mark.parametrize("weights", ["full", "lora"])
def test_a_sharded_model(weights):
    """In fp32, the check after each sync would refuse weights that were not gathered whole."""
    run = processes.call(processes.NEURON, on_two_ranks, move_the_shards_and_sync, weights=weights, fsdp=True)
    errors, loads = run.value
    assert errors == [None, None] and len(loads) == 1


@full
@pytest.mark.parametrize("layout", [{"fsdp": True}, {"parallelism_config": TP}], ids=["FSDP2", "TP"])
def test_a_whole_run_of_a_sharded_model(layout):
    ranks, _ = processes.call(processes.NEURON, on_two_ranks, **layout).value
    for run in ranks:
        assert isinstance(run, dict), run
        assert_on_policy(run)
        assert_no_late_compile(run)


@full
def test_a_failed_sync_stops_every_rank():
    errors, _ = processes.call(processes.NEURON, on_two_ranks, refuses=True).value
    assert all("not today" in error for error in errors)
