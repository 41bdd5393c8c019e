"""Models with images on the engine. The inputs are laid out as their processors, which need torchvision, would."""

import pytest
import torch
import transformers as hf

from neuron_hf.generation import engine_for
from tests.generation.common import batch, cost, on_device, prompts
from tests.support import tiny

START, IMAGE, VIDEO = 2, 3, 4
PATCH_VALUES = 3 * 2 * 4 * 4
OPTIONS = {"max_new_tokens": 20, "suppress_tokens": [IMAGE]}


def make_pair(family):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}
    text = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope, "initializer_range": 0.2}
    text |= {"pad_token_id": tiny.PAD, "bos_token_id": None, "eos_token_id": tiny.EOS}
    tower = {"depth": 1, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2}
    if family == "qwen2_vl":
        tower |= {"embed_dim": 16, "hidden_size": 32}
    else:
        tower |= {"hidden_size": 16, "out_hidden_size": 32, "intermediate_size": 16, "window_size": 16}
    if family == "qwen3_vl":  # it adds features of the image to its first layer
        text["head_dim"], tower["deepstack_visual_indexes"] = 8, [0]
    tokens = {"vision_start_token_id": START, "image_token_id": IMAGE, "video_token_id": VIDEO}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, text_config=text, vision_config=tower, **tokens)
    stock = hf.AutoModelForImageTextToText.from_config(config).eval()
    return stock, on_device(stock)


@pytest.fixture(scope="module", params=["qwen2_vl", "qwen3_vl", pytest.param("qwen2_5_vl", marks=pytest.mark.full)])
def models(request):
    return make_pair(request.param)


def inputs(*rows):
    """A row is a list of text lengths and of images, each as (seed, height, width) in patches."""
    ids, images = [], []
    for row in rows:
        ids.append([])
        for part in row:
            images += [part] if isinstance(part, tuple) else []
            ids[-1] += [START, *[IMAGE] * (part[1] * part[2] // 4)] if isinstance(part, tuple) else prompts(part)[0]
    text = batch(ids)
    pixels = [torch.randn(h * w, PATCH_VALUES, generator=torch.Generator().manual_seed(seed)) for seed, h, w in images]
    grids = torch.tensor([[1, h, w] for _, h, w in images])
    types = (text["input_ids"] == IMAGE).int()
    return text | {"pixel_values": torch.cat(pixels), "image_grid_thw": grids, "mm_token_type_ids": types}


def test_greedy_output_matches_stock(models, announcements):
    stock, model = models
    # The same text with other pixels; text alone; two images, one of them across the edge of a chunk.
    given = inputs([3, (0, 4, 8), 2], [3, (1, 4, 8), 2], [9], [2, (2, 4, 8), 112, (3, 8, 4), 4])
    expected = stock.generate(**given, **OPTIONS).tolist()
    assert expected[0] != expected[1]
    assert model.generate(**given, **OPTIONS).tolist() == expected
    assert engine_for(model).usage.tokens and not any("warning" in line for line in announcements)

    again = {name: tensor.to("neuron") for name, tensor in inputs([50, (4, 8, 4), 7], [1, (5, 4, 8), 30]).items()}
    assert cost(lambda: model.generate(**again, **OPTIONS)).programs == 0


def test_a_groups_image_is_encoded_once():
    model, row = make_pair("qwen2_vl")[1], [3, (0, 16, 24), 2]
    model.generate(**inputs(*[row] * 8), **OPTIONS)
    one, eight = (
        cost(lambda n=n: model.generate(**inputs(*[row] * n), **OPTIONS | {"max_new_tokens": 1})) for n in (1, 8)
    )
    assert eight.flash_attentions == one.flash_attentions and eight.flops < 1.2 * one.flops  # the merger takes all


def test_a_decoder_that_sees_an_image_in_both_directions_matches_stock(announcements):
    text = tiny.make_config("gemma3_text", sliding_window=8).to_dict()
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4}
    torch.manual_seed(0)
    config = hf.Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4, image_token_index=IMAGE)
    stock = hf.Gemma3ForConditionalGeneration(config).eval()
    torch.nn.init.normal_(stock.model.multi_modal_projector.mm_input_projection_weight)
    given = batch([[*prompts(before)[0], *[IMAGE] * 4, *prompts(after)[0]] for before, after in ((20, 2), (1, 1))])
    given |= {"token_type_ids": (given["input_ids"] == IMAGE).long(), "pixel_values": torch.randn(2, 3, 16, 16)}
    model = on_device(stock)
    assert model.generate(**given, **OPTIONS).tolist() == stock.generate(**given, **OPTIONS).tolist()
    assert engine_for(model).usage.tokens and not any("warning" in line for line in announcements)


def test_a_truncated_prompt_fails_as_in_stock(models):
    given = inputs([3, (0, 4, 8), 2])
    given |= {name: given[name][:, 6:] for name in ("input_ids", "attention_mask", "mm_token_type_ids")}
    with pytest.raises(RuntimeError, match="shape mismatch"):
        models[1].generate(**given, **OPTIONS)
