"""The CPU's stand-ins for stock modules, against the same arithmetic in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import tiny_model
from torch import nn

from lakectl.ingest.engine import Sampler
from lakectl.ingest.engine.cpu import linear, norm, packing
from lakectl.ingest.engine.fusion import fuse
from lakectl.ingest.engine.sampling import NO_TOKEN


def assert_rounded_once(found, exact):
    assert found.shape == exact.shape
    assert torch.allclose(found.double(), exact, rtol=torch.finfo(found.dtype).eps / 2, atol=1e-5)


@pytest.mark.skipif(not linear.IS_SUPPORTED, reason="we have no linear kernel for this processor")
@settings(max_examples=40)
@given(
    n_rows=st.sampled_from([0, 1, 5, 6, 7, 50]),
    n_inputs=st.sampled_from([2, 34, 1540, 3100]),
    n_outputs=st.sampled_from([1, 32, 33, 64, 200]),
    has_bias=st.booleans(),
    is_gated=st.booleans(),
    n_threads=st.integers(1, 7),
)
def test_a_linear_layer_of_any_shape_on_any_number_of_threads(
    n_rows, n_inputs, n_outputs, has_bias, is_gated, n_threads
):
    torch.manual_seed(0)
    up, gate = (nn.Linear(n_inputs, n_outputs, has_bias, dtype=torch.bfloat16).to(linear.DTYPE) for _ in range(2))
    hidden = torch.randn(n_inputs, 1, n_rows).to(linear.DTYPE).permute(1, 2, 0)
    with pytest.MonkeyPatch.context() as patch:  # the shares of more threads than there are cores run in turn
        patch.setattr(linear, "launch", lambda kernel, *arguments: kernel(n_threads, *arguments))
        found = linear.PanelLinear(up, gate if is_gated else None)(hidden)
    exact = up.double()(hidden.double())
    assert_rounded_once(found, nn.functional.silu(gate.double()(hidden.double())) * exact if is_gated else exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [2, 64, 100])
def test_the_norm(dtype, width):
    torch.manual_seed(0)
    states = torch.randn(1, 3, 5, width).to(dtype)
    exact, scale = states.double(), torch.randn(width)
    normed = exact / (exact.square().mean(-1, keepdim=True) + 0.01).sqrt() * scale
    assert_rounded_once(norm.Norm(scale, 0.01, less_one=False)(states), normed)


def test_a_float32_weight_that_bfloat16_cannot_hold_keeps_every_bit():
    layer = nn.Linear(8, 8, bias=False, dtype=torch.bfloat16).float()
    with torch.inference_mode():
        layer.weight[7, 6] = 1 + 2**-23
        assert torch.equal((packing.packed(layer) or layer)(torch.eye(8)), layer.weight.T)


def test_without_torchs_private_operators_the_stock_layers_stay(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(packing, "_packer", packing._packer.__wrapped__)
    model = tiny_model("llama")
    fuse([model])
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear


@pytest.mark.parametrize("vocabulary", [7, 384, 1000])
def test_greedy_takes_the_first_of_the_best_tokens(vocabulary):
    logits = torch.randint(50, (40, vocabulary), generator=torch.Generator().manual_seed(0)).bfloat16()
    logits[0, -1], logits[1, 3] = torch.nan, torch.inf
    assert Sampler()(logits, []).tolist() == [NO_TOKEN] * 2 + [row.index(max(row)) for row in logits[2:].tolist()]
