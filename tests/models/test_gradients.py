"""The gradients that were worked out by hand, against finite differences and plain layers."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck

from rlhf_nb.models.fast.gradients import Gate, Normalise
from rlhf_nb.models.fast.products import joined


def numbers(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.manual_seed(0)).requires_grad_()


def test_the_norm():
    x = numbers(2, 3, 8)
    torch.testing.assert_close(Normalise.apply(x, 0.1), F.rms_norm(x, [8], eps=0.1))
    assert gradcheck(lambda x: Normalise.apply(x, 0.1), x)


def test_the_gate():
    x = numbers(3, 8)
    torch.testing.assert_close(Gate.apply(x.clone()), F.silu(x[:, :4]) * x[:, 4:])
    assert gradcheck(lambda x: Gate.apply(x.clone()), x)


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("targets", [["all-linear"], ["k_proj"], ["up_proj"]])
def test_joined_layers_give_the_gradients_of_separate_ones(load, nudge, targets, count):
    attention = nudge(load("qwen2").with_lora(2, 4, targets)).blocks[0].self_attn
    layers = attention.q_proj, attention.k_proj, attention.v_proj  # they have biases
    rows = numbers(count, 32).float()
    wanted = [rows, *(w for layer in layers for w in layer.parameters() if w.requires_grad)]
    ours, plain = joined(*layers)(rows), torch.cat([layer(rows) for layer in layers], dim=1)
    torch.testing.assert_close(ours, plain)
    slopes = (torch.autograd.grad(out.sin().sum(), wanted) for out in (ours, plain))
    torch.testing.assert_close(*slopes, atol=1e-4, rtol=1e-4)
