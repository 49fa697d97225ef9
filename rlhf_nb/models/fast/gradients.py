"""Llama's norm and gate, with gradients worked out by hand.

Autograd would keep each intermediate tensor, and read it again on the way back.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.function import Function, once_differentiable


class Normalise(Function):
    """y = x s, where s = 1 / √(mean x² + ε). A slope g by y is (g - y mean(g y)) s by x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = scale.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(y := x * scale, scale)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        work = slope * y
        along = work.mean(dim=-1, keepdim=True)
        return torch.addcmul(slope, y, along, value=-1, out=work).mul_(scale), None


class Gate(Function):
    """y = a σ(a) b, of the two halves a and b of each row, which it overwrites.

    Its derivative by b is a σ(a), and by a it is y + σ(a) (b - y).
    """

    @staticmethod
    def forward(ctx: Any, both: Float[Tensor, "row 2*width"]) -> Float[Tensor, "row width"]:
        a, b = both.data.chunk(2, dim=1)
        sigmoid = a.sigmoid()
        y = a.mul_(sigmoid) * b
        ctx.save_for_backward(torch.lerp(y, b, sigmoid, out=b), a)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> Tensor:
        both = slope.new_empty(len(slope), 2 * slope.shape[1])
        for half, derivative in zip(both.chunk(2, dim=1), ctx.saved_tensors, strict=True):
            torch.mul(slope, derivative, out=half)
        return both
