"""The device reports a fault late, in words of its own. A run says so once, and still matches stock."""

import functools
import os
import re

import pytest
import torch
import transformers

from neuron_hf.backend.regions import Region
from tests.matrix import parity, record
from tests.matrix.cell import Cell, build
from tests.matrix.cells import CELLS as CELLS_OF_THE_MATRIX
from tests.matrix.script_cells import LINEAR_ATTENTION
from tests.support import processes

FAULT = "NEURON_HF_EMULATE_FAULT"
SHORT = {"max_steps": 3, "eval_strategy": "no", "save_strategy": "no"}
ONE_LAYER = {"num_hidden_layers": 1}


def with_a_hook(arguments):
    arguments["model"] = model = transformers.AutoModelForCausalLM.from_pretrained(arguments["model"])
    arguments["args"].model_init_kwargs = None
    model.model.layers[0].register_forward_hook(lambda *_: None)


def short(trainer, config=None, model=None, edit=None, **options):
    def without_evaluation(arguments):
        del arguments["eval_dataset"]
        if edit:
            edit(arguments)

    config, model = SHORT | (config or {}), ONE_LAYER | (model or {})
    return Cell(trainer, config=config, model=model, customise=without_evaluation, **options)


CELLS = {
    "SFT": short("SFT"),
    "NKI": short("SFT"),
    "GRPO": short("GRPO"),
    "experts": short("SFT", {"router_aux_loss_coef": 0.1}, family="qwen3_moe"),
    "distillation": short("Distillation", family="llama"),
    "streamed": short("SFT", {"max_length": 4096}, data="streaming"),
    "noise": short("SFT", {"neftune_noise_alpha": 5}, {"embd_pdrop": 0.2}, family="gpt2"),
    "smoothing": short("SFT", {"label_smoothing_factor": 0.1}),
    "packed blocks": short("SFT", family="opt"),
    "recurrent GRPO": short("GRPO", model={"num_hidden_layers": 2} | LINEAR_ATTENTION, family="qwen3_5_text"),
    "rows": CELLS_OF_THE_MATRIX["Seq2SeqTrainer, bart, defaults"],
    "recurrent": short("SFT", model={"num_hidden_layers": 2}, family="lfm2"),
    "bad words": short("GRPO", {"generation_kwargs": {"bad_words_ids": [[7]]}}),
    "op by op": short("SFT", family="llama", edit=with_a_hook),
    "bf16 weights": short("SFT", weights="bfloat16"),
    "bf16 GRPO": short("GRPO", {"bf16": True}),
}
# Stock draws other noise, and rounds at other places. These must match the device's own run without the fault.
UNLIKE_STOCK = ("noise", "bf16 weights", "bf16 GRPO")
FORWARD, BOTH = ["forward"], ["forward", "backward"]
LISTED_TOKENS = "the LM head's listed tokens"  # only a caller's own arguments reach it
CACHED_PROMPTS = "the writing of cached prompts"
# These need several ranks, or a quantized model that is run outside our layers.
WITHOUT_A_CELL = {"the gathered weights of generation", "the expansion of a quantized weight"}
REGIONS = {
    "a decoder layer": ("SFT", BOTH),
    "an embedding or the final norm": ("SFT", BOTH),
    "the LM head": ("SFT", FORWARD),
    "the LM head's gradient": ("SFT", FORWARD),
    "the rounding of the LM head's gradient": ("bf16 weights", FORWARD),
    "the LM head's expression": ("smoothing", FORWARD),
    "the gradient of the LM head's expression": ("smoothing", FORWARD),
    "a packed block": ("packed blocks", BOTH),
    "a block of the row layout": ("rows", BOTH),
    "the clipping of gradients": ("SFT", FORWARD),
    "the routers' logits": ("experts", BOTH),
    "the gathering of the routers' logits": ("experts", BOTH),
    "the prefill of a recurrent layer": ("recurrent GRPO", FORWARD),
    "the noise of generation": ("GRPO", FORWARD),
    "the prefill of decoder layers": ("GRPO", FORWARD),
    "a segment of a recurrent block": ("recurrent", BOTH),
    "the segments of a recurrent block": ("recurrent", BOTH),
    "the joining of segments": ("recurrent", BOTH),
    "the head of generation": ("bad words", FORWARD),
    "a projection of the row layout": ("op by op", BOTH),
    "attention in the row layout": ("op by op", BOTH),
    "the NKI head": ("NKI", FORWARD),
    "the NKI head's gradient": ("NKI", FORWARD),
    "the distillation head": ("distillation", FORWARD),
    "the distillation head's gradient": ("distillation", FORWARD),
    "the experts' balancing loss": ("experts", BOTH),
    "the test of seeded noise": ("noise", FORWARD),
    "the embedding's dropout": ("noise", BOTH),
    "NEFTune's noise": ("noise", BOTH),
    "the embedding of a prompt": ("GRPO", FORWARD),
    "the embedding of a decode step": ("GRPO", FORWARD),
    "the decoder layers of generation": ("GRPO", FORWARD),
    "the head and sampler of generation": ("GRPO", FORWARD),
    "the copy of cache pages": ("GRPO", FORWARD),
    "the cast of the weights for generation": ("bf16 GRPO", FORWARD),
}
IN_CI = [("a decoder layer", "backward"), ("the LM head's gradient", "forward")]
CASES = [(region, direction) for region, (_, directions) in REGIONS.items() for direction in directions]


def planting(region, direction, run=Region._run):
    """A `Region._run` with the fault in one region. The variable names a function, and several share a name."""

    def planted(self, *args, **kwargs):
        function = getattr(self._function, "__qualname__", None)
        os.environ[FAULT] = f"{function}:{direction}" if self._name == region else ""
        return run(self, *args, **kwargs)

    return planted


def run_with(name, variables=None, fault=None):
    """The trainer is given the same completions on both sides, so those that the device sampled come apart."""
    from neuron_hf.generation.engine import Engine

    os.environ.update(variables or {}, NEURON_HF_HEAD="nki" if name == "NKI" else "torch")
    Region._run = planting(*fault) if fault else Region._run
    sampled, generate = [], Engine.generate

    def noting(*args, **kwargs):
        sampled.append((sequences := generate(*args, **kwargs)).tolist())
        return sequences

    Engine.generate = noting
    return record.run(CELLS[name]), sampled


@functools.cache
def without_a_fault(name, on_device):
    return processes.call(processes.NEURON if on_device else processes.CPU, run_with, name).value


def warning_of_a_run_that_matches(name, fault=None, **variables):
    (ours, sampled), output = processes.call(processes.NEURON, run_with, name, variables, fault)
    errors = parity.errors_against(ours, without_a_fault(name, name in UNLIKE_STOCK)[0])
    assert all(error <= parity.FP32_LIMITS[kind] for kind, error in errors.items()), errors
    if "GRPO" in name:
        assert sampled and sampled == without_a_fault(name, True)[1]
    # Run op by op, a block copies a gradient at the first batch that takes two pieces.
    assert ours.late_compiles <= (name == "rows")
    (warning,) = [x for x in output.splitlines() if "[neuron-hf] warning" in x and "late compile" not in x]
    return warning


def test_no_region_is_overlooked():
    sources = [path for folder in ("neuron_hf", "trainer_patches") for path in (processes.ROOT / folder).rglob("*.py")]
    names = {name for path in sources for name in re.findall(r'\bregion\("(.+?)"\)', path.read_text())}
    assert names == {*REGIONS, LISTED_TOKENS, CACHED_PROMPTS, *WITHOUT_A_CELL}


@pytest.mark.parametrize(
    ("region", "direction"), [pytest.param(*case, marks=() if case in IN_CI else pytest.mark.full) for case in CASES]
)
def test_a_graph_that_does_not_compile(region, direction):
    warning = warning_of_a_run_that_matches(REGIONS[region][0], (region, direction))
    assert f"the compiler rejected {region}, " in warning
    assert "NCC_ITEN404" in warning


def scores_of_listed_tokens(direction):
    from neuron_hf.training.head.blocks import Projection, Transform
    from neuron_hf.training.head.log_probs import score_tokens

    Region._run = planting(LISTED_TOKENS, direction)
    exact = [torch.randn(size, 8, requires_grad=True) for size in (5, 30)]
    hidden, weight = ours = [x.detach().to("neuron").requires_grad_() for x in exact]
    ids, projection = torch.randint(30, (5, 3)), Projection(weight, None, Transform(torch.float32))
    scores = score_tokens(hidden, torch.arange(5), ids[:, 0], projection, 8, score_ids=ids)["score_log_probs"]
    expected = (exact[0] @ exact[1].T).log_softmax(1).gather(1, ids)
    return [
        [x.detach().cpu() for x in (result, *torch.autograd.grad(result.sum(), leaves))]
        for result, leaves in ((scores, ours), (expected, exact))
    ]


@pytest.mark.full
@pytest.mark.parametrize("direction", BOTH)
def test_a_graph_of_listed_tokens_that_does_not_compile(direction):
    (ours, exact), output = processes.call(processes.NEURON, scores_of_listed_tokens, direction)
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-4)
    assert output.count("[neuron-hf] warning") == output.count(f"the compiler rejected {LISTED_TOKENS}") == 1


def texts_after_an_image():
    from tests.generation import test_vision

    Region._run, given = planting(CACHED_PROMPTS, "forward"), test_vision.inputs([3, (0, 4, 8), 2])
    return [model.generate(**given, **test_vision.OPTIONS).tolist() for model in test_vision.make_pair("qwen3_vl")]


@pytest.mark.full
def test_a_graph_of_cached_prompts_that_does_not_compile():
    (stock, ours), output = processes.call(processes.NEURON, texts_after_an_image)
    assert ours == stock and output.count(f"the compiler rejected {CACHED_PROMPTS}") == 1


@pytest.mark.parametrize("direction", [pytest.param("forward", marks=pytest.mark.full), "backward"])
def test_a_flash_kernel_that_fails_behind_its_gate(direction):
    warning = warning_of_a_run_that_matches("SFT", **{FAULT: f"flash:{direction}"})
    assert "flash attention kernel failed" in warning


def test_a_core_that_is_too_small_for_the_worst_batch():
    warning = warning_of_a_run_that_matches("streamed", NEURON_HF_EMULATE_MEMORY_GIB=str(17 / 1024))
    assert "of 16384 tokens, does not fit in memory" in warning


def steps_on_a_small_core():
    """Each step runs out of memory in its backward pass, with no wait between that and the optimizer."""
    from accelerate.utils import find_executable_batch_size

    os.environ["NEURON_HF_EMULATE_MEMORY_GIB"] = str(5 / 1024)
    weight = torch.zeros(1, device="neuron", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)

    @find_executable_batch_size(starting_batch_size=6)
    def step(rows):
        optimizer.zero_grad()
        weight.sum().backward()
        torch.ones(rows, 2**18, device="neuron")  # 1 MiB a row
        optimizer.step()
        return rows

    return step(), weight.item()


def test_a_search_for_the_batch_size_takes_no_step_on_a_batch_that_failed():
    assert processes.call(processes.NEURON, steps_on_a_small_core).value == (4, -1)


def batch_size_found():
    os.environ["NEURON_HF_EMULATE_MEMORY_GIB"] = str(3 / 1024)  # 14 rows need 3.4 MiB
    trainer = build(short("SFT", {"auto_find_batch_size": True, "per_device_train_batch_size": 14}))
    return trainer.train().global_step, trainer.state.train_batch_size


@pytest.mark.full
def test_auto_find_batch_size_knows_the_runtimes_error():
    steps, batch_size = processes.call(processes.NEURON, batch_size_found).value
    assert steps == 3
    assert batch_size < 14
