import pytest
import torch


@pytest.mark.parametrize("rows", [3, 100])
@pytest.mark.parametrize("with_out", [False, True])
def test_a_bf16_product_is_summed_in_fp32_and_rounded_once(rows, with_out):
    torch.manual_seed(0)
    left, right = torch.randn(rows, 512).bfloat16(), torch.randn(512, 600).bfloat16()
    out = {"out": torch.empty(rows, 700, dtype=torch.bfloat16, device="neuron")[:, :600]} if with_out else {}
    product = torch.mm(left.to("neuron"), right.to("neuron"), **out)
    assert product.dtype == torch.bfloat16
    assert product is out.get("out", product)
    torch.testing.assert_close(product.cpu().double(), left.double() @ right.double(), rtol=2**-8, atol=1e-3)
