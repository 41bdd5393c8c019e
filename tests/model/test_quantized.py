"""Quantized weights on the device, against bitsandbytes on the CPU and against Transformers' own expansion."""

import copy
import json

import peft
import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from neuron_hf.errors import UsageError
from neuron_hf.model import copies, quantized
from neuron_hf.model.formats import BlockFp8, Mxfp4
from neuron_hf.training.boundary import Boundary
from tests.support.quantized import NF4, four_bits, saved

IDS = torch.arange(5, 45).view(2, 20)
full = pytest.mark.full
load = transformers.AutoModelForCausalLM.from_pretrained
WHOLE = {"mxfp4": transformers.Mxfp4Config, "fp8": transformers.FineGrainedFP8Config}
# The family, and the format of its checkpoint or what bitsandbytes is told.
MODELS = {
    "NF4": ("qwen2", NF4),
    "FP4": ("gpt2", {"bnb_4bit_quant_storage": "bfloat16"}),
    "MXFP4": ("gpt_oss", "mxfp4"),
    "FP8": ("qwen3_moe", "fp8"),
}


def pair(name, folder):
    """Stock's model on the CPU, and ours."""
    family, kind = MODELS[name]
    if isinstance(kind, str):
        stock = load(saved(folder, family, kind), quantization_config=WHOLE[kind](dequantize=True))
        return stock, load(folder, device_map="auto")
    stock = load(saved(folder, family), quantization_config=four_bits(**kind), device_map="cpu")
    return stock, load(folder, quantization_config=four_bits(**kind))


def adapted(model, config=None):
    torch.manual_seed(0)
    targets = ["c_attn"] if model.config.model_type == "gpt2" else ["q_proj", "o_proj"]
    model = peft.get_peft_model(model, copy.deepcopy(config) or peft.LoraConfig(target_modules=targets))
    for weight in (x for x in model.parameters() if x.requires_grad):
        weight.data.copy_(torch.linspace(0, 99, weight.numel()).sin().view_as(weight) / 9)
    return model.train()


def step(model):
    (loss := model(input_ids=IDS, labels=IDS).loss).backward()
    return loss.detach().cpu(), [x.grad.cpu() for x in model.parameters() if x.requires_grad]


def assert_same_step(stock, model):
    with (boundary := Boundary()).running(), boundary.on_host():
        boundary.intercept(model)
        found = step(model)
    torch.testing.assert_close(found, step(stock), atol=1e-5, rtol=1e-4)


def test_every_code_and_scale_of_mxfp4_expands_exactly():
    codes = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).expand(2, 125, -1, -1)
    exponents = torch.arange(2, 252, dtype=torch.uint8).view(2, 125, 1).expand(-1, -1, 16)
    found = Mxfp4((2, 512, 125), torch.bfloat16).expand((codes, exponents), torch.bfloat16)
    assert torch.equal(found, convert_moe_packed_tensors(codes, exponents))


def test_every_code_of_fp8_expands_exactly_and_a_ragged_edge_takes_its_blocks_scale():
    codes, scales = torch.arange(256, dtype=torch.uint8).view(16, 16), torch.rand(2, 4)
    codes = codes.masked_fill(codes & 127 == 127, 0)  # NaN
    expected = Fp8Dequantize(None)._dequantize_one(codes.view(torch.float8_e4m3fn), scales)
    form = BlockFp8((13, 15), torch.float32, (8, 4))
    assert torch.equal(form.expand((codes[:13, :15], scales), torch.float32), expected[:13, :15])


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_four_bits_expand_as_in_bitsandbytes_at_a_size_that_fills_no_block(kind, nested):
    from bitsandbytes import functional, nn

    layer = nn.Linear4bit(301, 67, compress_statistics=nested, quant_type=kind).to("cpu")
    expected = functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    torch.testing.assert_close(copies.with_interfaces(layer).weight, expected, atol=0, rtol=2e-7)


@pytest.mark.parametrize("compute", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_a_bf16_model_rounds_where_bitsandbytes_does(compute, given):
    from bitsandbytes import nn

    def run(layer):
        values = torch.linspace(-1, 1, 192).view(3, 64).to(given).requires_grad_()
        (result := layer(values)).square().sum().backward()
        return result, values.grad

    layer = nn.Linear4bit(64, 32, compute_dtype=compute, quant_type="nf4").bfloat16().to("cpu")
    torch.testing.assert_close(run(copies.with_interfaces(layer)), run(layer), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x == "MXFP4" else full) for x in MODELS])
def test_lora_trains_in_compiled_layers_and_generates(name, tmp_path, messages):
    stock, model = map(adapted, pair(name, tmp_path))
    assert any(map(quantized.is_quantized, model.modules()))
    assert {x.device.type for x in model.parameters()} == {"neuron"}
    assert quantized.count_weights(model) == stock.get_nb_trainable_parameters()[1]
    assert_same_step(stock, model)
    options = {"max_new_tokens": 3, "do_sample": False}
    expected = stock.eval().generate(input_ids=IDS, **options)
    assert torch.equal(model.eval().generate(input_ids=IDS.to("neuron"), **options).cpu(), expected)
    assert not [message for message in messages if "row layout" in message or "stock" in message]


@full
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("in_a_block", [False, True], ids=["compiled blocks", "op by op"])
def test_the_row_layout_takes_them(name, in_a_block, tmp_path, messages):
    stock, model = map(adapted, pair(name, tmp_path))
    hooked = next(x for x in model.modules() if hasattr(x, "lora_A")) if in_a_block else model.get_input_embeddings()
    hooked.register_forward_hook(lambda *_: None)
    assert_same_step(stock, model)
    assert any("op by op" in message for message in messages) == in_a_block


@full
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("NF4", peft.LoraConfig(target_modules="all-linear", use_dora=True)),
        ("NF4", peft.OFTConfig(target_modules=["q_proj"], oft_block_size=4)),
        ("NF4", peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
        ("FP8", peft.LoraConfig(target_modules=["q_proj"], use_dora=True)),
        ("FP8", peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["o_proj"])),
        ("MXFP4", peft.LoraConfig(target_modules=[], target_parameters=["mlp.experts.down_proj"])),
    ],
    ids=["DoRA", "OFT", "IA3", "DoRA on FP8", "modules_to_save", "LoRA on experts"],
)
def test_other_adapters_match(name, config, tmp_path, messages):
    assert_same_step(*(adapted(model, config) for model in pair(name, tmp_path)))
    assert not [message for message in messages if "row layout" in message]


@pytest.mark.parametrize("compiler", ["neuron", "aot_eager_decomp_partition"])
def test_no_expanded_matrix_is_kept_for_the_backward_pass(compiler):
    from bitsandbytes import nn

    layer = copies.with_interfaces(nn.Linear4bit(64, 128, quant_type="nf4").to("cpu").to("neuron"))
    values, kept = torch.ones(2, 64).to("neuron").requires_grad_(), []
    run = torch.compile(lambda x: layer(x), backend=compiler, dynamic=False, fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
        run(values)
    assert 64 * 128 // 2 <= sum(kept) < 64 * 128


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x == "FP8" else full) for x in MODELS])
def test_a_model_saves_in_its_format_and_merges(name, tmp_path):
    def logits(folder):
        return load(tmp_path / folder, device_map="cpu")(IDS).logits

    stock, model = pair(name, tmp_path / "original")
    model.save_pretrained(tmp_path / "again")
    assert "quantization_config" in json.loads((tmp_path / "again/config.json").read_text())
    torch.testing.assert_close(logits("again"), stock(IDS).logits, atol=1e-5, rtol=1e-5)
    adapted(model).merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = adapted(stock).merge_and_unload().eval()(IDS).logits
    torch.testing.assert_close(logits("merged"), expected, atol=1e-4, rtol=1e-4)


def test_a_trainer_without_adapters_gets_whole_weights(tmp_path):
    model = load(saved(tmp_path, "gpt_oss", "mxfp4"))
    transformers.trainer.validate_quantization_for_training(model)
    stock = load(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_block_size": [4, 16]}, "is not stored as"),
        ({"weight_block_size": [12, 16]}, "no multiple of its blocks"),
        ({"modules_to_not_convert": ["lm_head", "q_proj"]}, "cannot stay quantized"),
    ],
)
def test_a_checkpoint_that_is_not_as_its_config_says_is_refused(change, message, tmp_path):
    config = transformers.AutoConfig.from_pretrained(saved(tmp_path, "qwen3_moe", "fp8"))
    config.quantization_config |= change
    with pytest.raises(UsageError, match=f"{message}.*dequantize=True"):
        load(tmp_path, config=config)
