import contextlib
import io
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from neuron_hf import backend
from neuron_hf.cli import commands
from neuron_hf.rehearsal import jobs, layout
from neuron_hf.rehearsal import run as rehearsal
from neuron_hf.rehearsal.sizing import Sizing, Suggestion
from tests.rehearsal import scripts
from tests.support import processes, tiny

SFT = """
    config = trl.SFTConfig(**common, max_steps=1000, eval_strategy="steps")
    trl.SFTTrainer(model, config, None, rows("text"), rows("text"), tokenizer).train()
"""
PLANTED = """
    class Planted(trl.SFTTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            self.latest = loss.item()  # item
            ids = inputs["input_ids"]
            self.words = ids[ids > 4]  # mask
            self.middle = loss.detach().repeat(3).sort()  # fallback
            return loss
    Planted(model, trl.SFTConfig(**common, save_strategy="no"), None, rows("text"), None, tokenizer).train()
"""
DPO = """
    model.save_pretrained("model")
    pairs = rows("prompt", "chosen", "rejected")
    trl.DPOTrainer("model", args=trl.DPOConfig(**common), train_dataset=pairs, processing_class=tokenizer).train()
"""
GRPO = """
    config = trl.GRPOConfig(**common, num_generations=2, max_completion_length=4, save_strategy="no")
    reward = lambda completion_ids, **_: [float(sum(ids) % 3) for ids in completion_ids]
    trl.GRPOTrainer(model, reward, config, rows("prompt"), processing_class=tokenizer).train()
"""
OWN_LOOP = """
    weight = torch.nn.Linear(1024, 1024, bias=False, device="neuron")  # 4 MiB
    optimizer = torch.optim.AdamW(weight.parameters(), fused=True)
    for length in range(384, 9999, 128):
        weight(torch.empty(1, length, 1024, device="neuron")).sum().backward()  # growing
        optimizer.step()
        optimizer.zero_grad()
"""
BY_LAYER = "  fsdp_version: 2\n  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n"
IN_ITS_OWN_SHAPES = processes.NEURON | {"NEURON_HF_DISABLE": "fixed_path"}  # or these lines would run on the host
MIB = 2**20


class Run(NamedTuple):
    status: int
    table: str
    report: dict
    lines: dict
    files: list
    page: str


def rehearse(body, *options, marks=(), variables=None, path="train.py"):
    scripts.fork_instead_of_spawning()
    os.environ.update(variables or {})
    with contextlib.redirect_stdout(io.StringIO()) as table:
        status = commands.main(["rehearse", *options, scripts.write(body, path)])
    report = Path("rehearsal/report.json")
    stored = json.loads(report.read_text()) if report.exists() else None
    lines, page = (
        {mark: scripts.line_of(mark, path) for mark in marks},
        stored and report.with_suffix(".html").read_text(),
    )
    return Run(status, table.getvalue(), stored, lines, os.listdir(), page)


def rehearsed(*args, env=processes.NEURON, may_fail=False, **kwargs):
    run, output = processes.call(env, rehearse, *args, **kwargs)
    assert may_fail or (run.report and not run.report["error"]), output
    return run


def found(run, event):
    return {one["line"]: one for one in run.report["findings"] if one["event"] == event and not one["planned"]}


def test_a_sound_job_passes_and_its_memory_adds_up():
    run = rehearsed(SFT, "--strict", "--steps=3")
    report, weights = run.report, sum(weight.nbytes for weight in tiny.make_model("llama", layers=1).parameters())
    assert run.status == 0 and "It fits, and nothing compiled late." in run.table and "out" not in run.files
    assert (report["version"], report["late_compiles"], report["job"]["path"]) == (1, 0, "fixed")
    check_the_keys_of_version_1(report)
    assert run.table.endswith("neuron-hf run --cores=1 train.py\n") and report["estimates"][0]["steps"] == 1000
    assert "The data has 40 rows" in run.table
    assert (report["job"]["steps"], report["job"]["planned_steps"]) == (3, 1000)
    assert report["findings"] and all(one["planned"] and "neuron_hf" not in one["line"] for one in report["findings"])
    phases = {phase["name"]: phase["parts"] for phase in report["memory"]["phases"]}
    step = phases["optimizer step"]
    assert (step["weights"], step["gradients"], step["optimizer"]) == pytest.approx(
        (weights, weights, 2 * weights), 0.01
    )
    assert "largest shape" not in phases  # it ran
    assert phases["evaluation"]["gradients"] == 0 < phases["evaluation"]["activations"]
    batches = report["padding"]["batches"]
    assert [batch["step"] for batch in batches] == [1, 2, 3] and sum(report["padding"]["histogram"]["counts"]) == 40
    assert all(8 <= batch["tokens"] <= 82 and batch["slots"] == 128 for batch in batches)


def check_the_keys_of_version_1(report):
    counters = "programs graphs launches syncs fallbacks flash_attentions plain_attentions flops moved_bytes"
    promised = [
        (report, "version kind emulated job instance error notes late_compiles total a_step timeline findings"),
        (report["job"], "target arguments ranks name trainer path steps planned_steps"),
        *((one, counters) for one in (report["total"], report["a_step"])),
        *((mark, f"name {counters}") for mark in report["timeline"]),
        (report["findings"][0], "event line code caller times what fix planned"),
        (report["programs"][0], "kind what change line launches"),
        (report["memory"], "fits peak_bytes capacity_bytes parts phases ran_out_in"),
        (report["padding"], "waste shapes row_lengths batches histogram"),
        (report["modelled"], "compile_seconds step_seconds late_compile_seconds_a_step"),
    ]
    assert (report["version"], report["kind"], report["emulated"]) == (1, "rehearsal", True)
    assert [key for found, keys in promised for key in keys.split() if key not in found] == []


def test_a_sizing_keeps_the_keys_of_version_1_and_gives_way_to_the_next_report(tmp_path):
    sized = Sizing("job", "1 core", 1, 1, 1, 2, "training", {"weights": 2}, (), Suggestion(("a=1",), "2 cores", 1, 1))
    rehearsal.write_json(tmp_path, sized.as_json())
    (tmp_path / "job.log").write_text("an earlier job's output")
    rehearsal.check_writable(tmp_path)
    stored = json.loads((tmp_path / "report.json").read_text())
    keys = "fits name hardware parameters global_batch capacity_bytes peak_bytes phase parts assumptions"
    assert stored["version"] == 1 and set(keys.split()) <= set(stored)
    assert {"overrides", "hardware", "peak_bytes", "global_batch"} <= set(stored["suggestion"])


def test_three_planted_lines_are_named():
    run = rehearsed(PLANTED, "--strict", "--steps=4", marks=("item", "mask", "fallback"), env=IN_ITS_OWN_SHAPES)
    item, mask, fallback = run.lines.values()
    assert run.status == 1 and all(line in run.table for line in run.lines.values())
    assert found(run, "sync")[item]["times"] == 2 and ".item()" in found(run, "sync")[item]["what"]
    assert mask in found(run, "sync") and "torch.where" in found(run, "late compile")[mask]["fix"]
    assert "aten::index, dim " in found(run, "late compile")[mask]["what"]
    assert list(found(run, "fallback")) == [fallback] and "aten::sort" in found(run, "fallback")[fallback]["what"]
    in_trl = [one for line, one in found(run, "sync").items() if line.startswith("trl/")]
    assert in_trl and all(one["caller"].startswith("train.py:") for one in in_trl)
    assert 0 < run.report["padding"]["waste"] < 1


def test_stock_dpo_points_at_the_boolean_masks():
    run = rehearsed(DPO, "--steps=4", env=processes.STOCK_ON_NEURON)
    masked = [one for one in found(run, "late compile").values() if one["what"].startswith("aten::index, dim 0")]
    assert run.status == 0 and run.report["job"]["path"] == "stock" and masked
    assert all(one["line"].startswith("trl/trainer/dpo_trainer.py:") and "mask" in one["code"] for one in masked)
    assert any(one["line"] in run.table for one in masked)
    assert any("a mask" in one["what"] for one in found(run, "non-flash attention").values())


def run_plainly(body):
    runpy.run_path(scripts.write(body))
    return backend.counters()._asdict(), torch.neuron.max_memory_allocated()


@pytest.mark.parametrize("body", [PLANTED, pytest.param(SFT, marks=pytest.mark.full)], ids=["own loss", "fixed"])
def test_watching_changes_no_count(body):
    body = (
        body.replace("max_steps=1000, ", "")
        .replace("**common", "**common, max_steps=3, logging_steps=1")
        .replace('rows("text"), tok', 'rows("text", count=4), tok')
    )
    counters, peak = processes.call(processes.NEURON, run_plainly, body).value
    report = rehearsed(body, "--steps=3").report
    same = ("programs", "launches", "syncs", "fallbacks", "flops")
    assert [report["total"][name] for name in same] == [counters[name] for name in same]
    peaks = [phase["bytes"] for phase in report["memory"]["phases"] if not phase["projected"]]
    assert max(peaks) == pytest.approx(peak, rel=0.005)


def test_generation_has_a_kv_cache():
    phases = {one["name"]: one["parts"] for one in rehearsed(GRPO, "--steps=3").report["memory"]["phases"]}
    assert phases["generation"]["kv_cache"] > 0 == phases["forward and backward"]["kv_cache"]


def test_a_growing_length_is_named_with_its_dimension():
    run = rehearsed(OWN_LOOP, "--steps=3", marks=["growing"])
    assert "dim 0: 512 to 640" in found(run, "late compile")[run.lines["growing"]]["what"]
    parts = run.report["memory"]["parts"]
    assert [parts[name] // MIB for name in ("weights", "optimizer")] == [4, 8]


@pytest.mark.parametrize("options, status", [((), 0), (("--strict",), 1)])
def test_an_overflow_is_reported(options, status):
    run = rehearsed(OWN_LOOP, *options, variables={"NEURON_HF_EMULATE_MEMORY_GIB": str(14 / 1024)})
    memory = run.report["memory"]
    assert (run.status, memory["fits"], memory["ran_out_in"]) == (status, False, "optimizer step")
    assert memory["parts"]["weights"] == memory["parts"]["gradients"] == 4 * MIB
    assert 14 * MIB < memory["peak_bytes"] <= 17 * MIB and "It does not fit" in run.table


def test_a_rare_long_example_is_foreseen():
    body = """
        data = Dataset.from_list([*rows("text", count=400), {"text": " w1" * 1000}])
        config = trl.SFTConfig(**common, max_steps=10**6, save_strategy="no")
        trl.SFTTrainer(model, config, None, data, None, tokenizer).train()
    """
    report = rehearsed(body, "--steps=3").report
    phases = {phase["name"]: phase for phase in report["memory"]["phases"]}
    assert max(batch["tokens"] for batch in report["padding"]["batches"]) < 100
    assert report["memory"]["peak_phase"] == "largest shape" and phases["largest shape"]["projected"]
    assert phases["largest shape"]["parts"]["optimizer"] == phases["optimizer step"]["parts"]["optimizer"]


@pytest.mark.parametrize(
    "body, words",
    [("1 / 0", "The job failed. ZeroDivisionError"), ("", "nothing to rehearse"), ("import os; os.abort()", "job.log")],
)
def test_a_job_that_does_not_train_fails(body, words):
    run = rehearsed(body, may_fail=True)
    assert run.status == 1 and words in run.table


def test_the_report_stays_out_of_the_output_folder():
    run = rehearsed('trl.SFTConfig(".", bf16=False)', may_fail=True)
    assert "rehearsal" not in run.files and "rehearsal-" in run.table


@pytest.mark.parametrize(
    "words, complaint",
    [
        (["--steps=2", __file__], "must be over 2"),
        (["--ranks=5", __file__], "from 1 to 4"),
        (["--ranks=2", "smollm2-135m-sft"], "hardware=2-cores"),
        (["--instance=p5.48xlarge", __file__], "trn2.48xlarge"),
        ([f"--report={__file__}/x", __file__], "cannot write"),
        (["--set=max_length=9", __file__], "under --shapes-only"),
        (["llama-3.1-405b-sft"], "With --shapes-only"),
        (["llama-3.1-405b-sft", "hardware=1-core"], "this machine has"),
    ],
)
def test_bad_requests_are_refused_at_once(words, complaint, capsys):
    assert commands.main(["rehearse", *words]) == 2
    assert complaint in capsys.readouterr().err


def test_many_replicas_are_rehearsed_as_two():
    job, notes = layout.emulable(jobs.parse("smollm2-135m-sft", ["hardware=64-cores"]))
    assert job.recipe().hardware.cores == 2 and "2 of its 64" in notes[0]


def command(folder, *words, **variables):
    env = processes.environment(variables)
    del env["NEURON_HF_EMULATE"]
    done = subprocess.run(
        [sys.executable, "-m", "neuron_hf", "rehearse", *words], cwd=folder, env=env, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "rehearsal/report.json").read_text())


def test_it_works_beside_aws_package(tmp_path):
    info = tmp_path / "aws/torch_neuronx-2.14.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: torch-neuronx\nVersion: 2.14.0\n")
    points = (
        "[torch.backends]\ntorch_neuronx = torch_neuronx:load\n[torch_dynamo_backends]\nneuron = torch_neuronx:load\n"
    )
    (info / "entry_points.txt").write_text(points)
    (tmp_path / "aws/torch_neuronx.py").write_text("raise SystemExit('the real device was loaded')")
    (tmp_path / "train.py").write_text(
        "import torch\nweight = torch.nn.Linear(2, 2, device='neuron')\n"
        "torch.compiler.list_backends()\ncompiled = torch.compile(weight, backend='neuron')\n"
        "optimizer = torch.optim.SGD(weight.parameters())\n"
        "while True: compiled(weight.weight).sum().backward(); optimizer.step()"
    )
    report = command(tmp_path, "--strict", "train.py", PYTHONPATH=str(tmp_path / "aws"), NEURON_RT_VISIBLE_CORES="8-15")
    assert report["total"]["graphs"] == 2


@pytest.mark.full
def test_a_script_on_two_ranks(tmp_path):
    scripts.write(SFT, tmp_path / "train.py")
    report = command(tmp_path, "--ranks=2", "--steps=3", "--strict", "train.py")
    assert any(program["kind"] == "collective" for program in report["programs"]) and not (tmp_path / "out").exists()


@pytest.mark.full
def test_a_script_under_an_accelerate_config(tmp_path):
    scripts.write(DPO.replace('"model"', "f\"model-{os.environ['RANK']}\""), tmp_path / "train.py")
    (tmp_path / "train.py").write_text("import os\n" + (tmp_path / "train.py").read_text())
    (tmp_path / "layout.yaml").write_text("distributed_type: FSDP\nnum_processes: 2\nfsdp_config:\n" + BY_LAYER)
    command(tmp_path, "--config=layout.yaml", "--steps=3", "--strict", "train.py")
    assert "sharding over 2 FSDP2 shards" in (tmp_path / "rehearsal" / "job.log").read_text()


@pytest.mark.full
def test_ranks_that_overflow_are_reported(tmp_path):
    scripts.write(PLANTED, tmp_path / "train.py")
    memory = command(tmp_path, "--ranks=2", "train.py", NEURON_HF_EMULATE_MEMORY_GIB=str(0.3 / 1024))["memory"]
    assert not memory["fits"] and memory["ran_out_in"] == "forward and backward" and memory["parts"]["weights"] > 0


@pytest.mark.full
def test_a_sharded_recipe_holds_half_of_the_weights(tmp_path):
    model = tiny.make_model("qwen3")
    model.save_pretrained(tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    overrides = ["model_name_or_path=model", "hardware=2-cores", "hardware.dp_shard=2", "save_strategy=steps"]
    report = command(tmp_path, "--steps=3", "smollm2-135m-sft", *overrides)
    (step,) = [phase["parts"] for phase in report["memory"]["phases"] if phase["name"] == "optimizer step"]
    half = sum(weight.nbytes for weight in model.parameters()) / 2
    assert (step["weights"], step["gradients"], step["optimizer"]) == pytest.approx((half, half, 2 * half), 0.02)
    assert not (tmp_path / "outputs").exists()


@pytest.mark.full
def test_shapes_only_fails_a_job_that_overflows(tmp_path, capsys):
    words = ["--shapes-only", "--strict", f"--report={tmp_path}", "qwen3-0.6b-sft", "per_device_train_batch_size=256"]
    words.append("sizing.read_data=false")
    assert commands.main(["rehearse", *words]) == 1
    assert "GiB" in capsys.readouterr().out and json.loads((tmp_path / "report.json").read_text())["version"] == 1
