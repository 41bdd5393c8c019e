import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.backend.counting import counted, ones


def attend(length, keys=None, heads=2, width=8, dtype=torch.float32, masked=False, **options):
    """What the forward and the backward pass each cost."""
    query = ones(1, heads, length, width, dtype=dtype, requires_grad=True)
    key = ones(1, 1, keys or length, width, dtype=dtype)
    mask = ones(length, keys or length, dtype=torch.bool) if masked else None
    with counted() as forward:
        result = scaled_dot_product_attention(query, key, key, mask, enable_gqa=True, **options)
    with counted() as backward:
        result.backward(result.detach())
    return forward, backward


@pytest.mark.parametrize(
    ("options", "flash"),
    [
        ({"length": 128, "is_causal": True}, (1, 1)),
        ({"length": 512, "dtype": torch.bfloat16}, (1, 1)),
        ({"length": 640}, (1, 0)),
        ({"length": 128, "keys": 256}, (1, 1)),
        ({"length": 128, "keys": 256, "is_causal": True}, (1, 0)),
        ({"length": 128, "heads": 513, "width": 1}, (0, 1)),
        ({"length": 128, "width": 129}, (1, 0)),
        ({"length": 100}, (0, 0)),
        ({"length": 128, "masked": True}, (0, 0)),
        ({"length": 128, "dtype": torch.float16}, (0, 0)),
    ],
)
def test_each_direction_has_its_own_gate(options, flash):
    assert [(cost.flash_attentions, cost.plain_attentions) for cost in attend(**options)] == [(n, 1 - n) for n in flash]


def test_dropout_and_decoding_never_get_the_kernel():
    dropped, decoded = attend(128, dropout_p=0.1)[0], attend(1, keys=128)[0]
    assert (dropped.flash_attentions, dropped.plain_attentions) == (0, 1)
    assert (decoded.flash_attentions, decoded.decode_attentions) == (0, 1)


def test_plain_attention_pays_for_the_whole_square():
    scores = 4 * 2 * 640 * 640
    forward, backward = attend(640, is_causal=True)
    assert forward.peak_bytes < scores / 10 and backward.peak_bytes > 2 * scores
    assert 2 * forward.flops == attend(640, masked=True)[0].flops == 4 * 2 * 640 * 640 * 8


def test_a_mask_with_is_causal_is_refused():
    with pytest.raises(RuntimeError, match="is_causal"):
        attend(128, masked=True, is_causal=True)
