"""What the inspection sees in a model, and what it lets pass."""

import copy
import functools
import pickle
from contextlib import ExitStack

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrize, prune
from transformers.integrations.neftune import activate_neftune
from transformers.models.llama import modeling_llama as llama

from neuron_hf.model import inspection, interception
from neuron_hf.model.architecture import examine
from neuron_hf.model.inspection import Unsupported
from tests.support import tiny


def mine(*args, **kwargs):
    pass


def disguised(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def patch(owner, name):
    return lambda model, patches: patches.setattr(owner, name, disguised(getattr(owner, name)))


def on_instance(path, name, make):
    def change(model, patches):
        module = model.get_submodule(path)
        setattr(module, name, make(getattr(module, name)))

    return change


def registered(registry, name):
    return lambda model, patches: patches.setitem(registry._global_mapping, name, disguised(registry()[name]))


def hook(path, kind):
    return lambda model, patches: getattr(model.get_submodule(path), f"register_{kind}_hook")(mine)


def global_hook(model, patches):
    patches.setitem(nn.modules.module._global_forward_hooks, -1, mine)


def adapter(config):
    return lambda model, patches: peft.get_peft_model(model, config)


CHANGES = {
    "`model.layers.1` has the forward hook `mine`": hook("model.layers.1", "forward"),
    "`lm_head` has the forward pre-hook": hook("lm_head", "forward_pre"),
    "`model.norm` has the backward hook": hook("model.norm", "full_backward"),
    "`model.layers.0.mlp` has the backward pre-hook": hook("model.layers.0.mlp", "full_backward_pre"),
    "`LlamaForCausalLM` has the forward hook": hook("", "forward"),
    "global forward hook": global_hook,
    "`LlamaMLP.forward` has been replaced": patch(llama.LlamaMLP, "forward"),
    "`Linear.forward` has been replaced": patch(nn.Linear, "forward"),
    "`Module._call_impl` has been replaced": patch(nn.Module, "_call_impl"),
    "modeling_llama.apply_rotary_pos_emb": patch(llama, "apply_rotary_pos_emb"),
    "functional.scaled_dot_product_attention": patch(nn.functional, "scaled_dot_product_attention"),
    "the attention function `sdpa`": registered(transformers.AttentionInterface, "sdpa"),
    "the mask function `sdpa`": registered(transformers.AttentionMaskInterface, "sdpa"),
    "the `forward` of `LlamaForCausalLM`": on_instance("", "forward", disguised),
    "the `forward` of `model`": on_instance("model", "forward", torch.no_grad()),
    "the `forward` of `model.layers.0.mlp`": on_instance("model.layers.0.mlp", "forward", torch.no_grad()),
    "the `_loss_function` of": on_instance("", "loss_function", disguised),
    "Softmax at `model.layers.0.mlp.act_fn`": on_instance("model.layers.0.mlp", "act_fn", lambda _: nn.Softmax(1)),
    "BatchNorm1d at `model.norm.1`": on_instance("model", "norm", lambda x: nn.Sequential(x, nn.BatchNorm1d(8))),
    "L1Unstructured": lambda model, _: prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.5) and None,
    "ParametrizedLinear": lambda m, _: parametrize.register_parametrization(m.lm_head, "weight", nn.Tanh()) and None,
    "by how often it occurs": on_instance("model.embed_tokens", "scale_grad_by_freq", lambda _: True),
    "attends in both directions": on_instance("model.layers.0.self_attn", "is_causal", lambda _: False),
    "PromptEmbedding": adapter(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
    "draws noise": adapter(peft.LoHaConfig(target_modules=["q_proj"], module_dropout=0.1)),
    "depends on the others": adapter(peft.LilyConfig(target_modules=["q_proj"])),  # it routes by the batch's mean
    "changes its own state": adapter(peft.OFTConfig(target_modules=["q_proj"], oft_block_size=4, coft=True)),
    "ALora": adapter(peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[7])),
    "AdaLora": adapter(peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9)),
}


@pytest.mark.parametrize("named", CHANGES)
def test_a_change_is_named_and_stops_packing_and_padding(named, monkeypatch):
    model = tiny.make_model("llama")
    examine(model)
    wrapped = CHANGES[named](model, monkeypatch)
    outermost = wrapped if isinstance(wrapped, nn.Module) else model
    with pytest.raises(Unsupported) as refusal:
        examine(model, outermost)
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    ("order", "named"), [([0], "has 1 layers"), ([1, 0], "moved to place 0"), ([0, 0], "moved to place 1")]
)
def test_a_changed_list_of_layers_is_not_packed(order, named):
    model = tiny.make_model("gemma2")
    model.model.layers = nn.ModuleList(model.model.layers[index] for index in order)
    with pytest.raises(Unsupported, match=named):
        examine(model)


def test_a_scale_that_was_set_on_the_model_itself_is_not_taken_from_its_config():
    model = tiny.make_model("cohere2")
    examine(model)
    model.logit_scale = 3.0
    with pytest.raises(Unsupported, match="scales its logits"):
        examine(model)


@pytest.mark.parametrize("family", tiny.PACKED)
def test_what_the_libraries_do_to_a_model_passes(family):
    from trl.trainer.utils import add_fused_lm_head

    def asks_for_gradients(module, inputs, output):
        output.requires_grad_(True)

    model = tiny.make_model(family)
    add_fused_lm_head(model)
    model(torch.tensor([[5, 6]]), output_hidden_states=True)  # which installs Transformers' capturing hooks
    model.enable_input_require_grads()
    model.get_input_embeddings().register_forward_hook(asks_for_gradients)
    model.state_dict = disguised(model.state_dict)  # no batch comes this way
    activate_neftune(model, 5.0)
    targets = ["c_attn", "o_proj", "dense"]
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, lora_dropout=0.1, task_type="CAUSAL_LM")
    )
    assert inspection.change_in(adapted) is None
    assert len(examine(model, adapted).layers) == 2


def test_an_interceptor_is_left_out_of_copies():
    model, ids = tiny.make_model(layers=1), torch.tensor([[5, 6]])
    with ExitStack() as until_end:
        interception.install(model, until_end, lambda forward, *args, **kwargs: "handled")
        assert model(ids) == "handled"
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        assert inspection.change_in(model) is None
        for each in copies:
            assert each.forward.__self__ is each and inspection.change_in(each) is None
    assert "forward" not in vars(model)
    assert all(torch.equal(each(ids).logits, model(ids).logits) for each in copies)
