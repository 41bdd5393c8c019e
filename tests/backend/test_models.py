"""Stock models that reach unusual ops give the CPU's loss and gradients."""

import copy

import pytest
import torch
import transformers

COMMON = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": ATTENTION | {"num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": ATTENTION | {"num_local_experts": 4, "intermediate_size": 16, "sliding_window": 4},
    "mamba": {"state_size": 4},
}


def assert_same_on_both(model, loss_of):
    on_device = copy.deepcopy(model).to("neuron")
    losses = [loss_of(model, "cpu"), loss_of(on_device, "neuron")]
    for loss in losses:
        loss.backward()
    gradients = [[weight.grad for weight in each.parameters()] for each in (model, on_device)]
    torch.testing.assert_close([losses[1], gradients[1]], [losses[0], gradients[0]], check_device=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_language_models(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON, **FAMILIES[family])
    ids = torch.randint(64, (2, 9))
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert_same_on_both(model, lambda model, device: model(ids.to(device), labels=ids.to(device)).loss)


def test_a_video_encoder():
    torch.manual_seed(0)
    nn, clip = torch.nn, torch.randn(2, 3, 4, 8, 8)
    model = nn.Sequential(nn.Conv3d(3, 4, 2), nn.BatchNorm3d(4), nn.GroupNorm(2, 4), nn.MaxPool3d(2), nn.LayerNorm(3))
    assert_same_on_both(model, lambda model, device: model(clip.to(device)).sin().mean())
