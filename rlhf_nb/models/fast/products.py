"""Rows times a layer's weights, which is most of what a language model costs on a CPU.

With a few rows, as in decoding, that product waits for memory. Published weights have 16 bits, so
they can be read at half the size and still be multiplied in float32, with the same result.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable
from torch.utils.weak import WeakIdKeyDictionary

Product = Callable[[Tensor], Tensor]

FEW = 32  # rows, up to which an operation costs more to start than to do

_AVX2 = bool(torch.cpu.get_capabilities().get("avx2"))
_ONEDNN = _AVX2 and torch.backends.mkldnn.is_available()
_HALVES = _AVX2 and "fbgemm" in torch.backends.quantized.supported_engines
_COPIES = WeakIdKeyDictionary()  # by weight, so a policy and its reference share one
MERGED = WeakIdKeyDictionary()  # by weight: the `down` and `up` whose product was merged into it


def _hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def through(layer: nn.Module, rows: Tensor) -> Tensor:
    """`layer(rows)`. For a few rows, oneDNN's product is quicker than the usual."""
    few = _ONEDNN and len(rows) <= FEW and not torch.is_grad_enabled()
    if few and type(layer) is nn.Linear and not _hooked(layer):
        product = torch.ops.mkldnn._linear_pointwise.default
        return product(rows, layer.weight, layer.bias, "none", [], "")
    return layer(rows)


def _frozen_matrix(layer: Any) -> Tensor | None:
    """Its float32 weights, if the layer does nothing but multiply by them, and they never train."""
    if type(layer) is not nn.Linear:
        return None if _hooked(layer) else getattr(layer, "matrix", None)
    trains = layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad)
    return None if trains or _hooked(layer) else layer.weight


def halved(layers: Sequence[Any]) -> Any:
    """Frozen layers as one, in float16, less their merged adapters. None if that would round."""
    if not _HALVES or any(type(x) is not nn.Linear or _frozen_matrix(x) is None for x in layers):
        return None
    weights = [weight for layer in layers for weight in (layer.weight, layer.bias)]
    # An edit through `.data` leaves the version alone, but seldom the first row.
    state = [(w.data_ptr(), w._version, w[0].sum().item()) for w in weights if w is not None]
    if _COPIES.get(weights[0], [None])[0] != state:
        bare = [w - MERGED[w][1] @ MERGED[w][0] if w in MERGED else w for w in weights[::2]]
        matrix = (torch.cat(bare) if len(bare) > 1 else bare[0]).contiguous()
        bias = None if layers[0].bias is None else torch.cat(weights[1::2])
        # Near 0, float16 has steps of 2⁻²⁴. Merging rounded the last bit of float32.
        fits = all(x.half().float().allclose(x, 2**-22, 2**-24) for x in matrix.split(1024))
        packed = torch.ops.quantized.linear_prepack_fp16(matrix, bias) if fits else None
        _COPIES[weights[0]] = state, packed
    return _COPIES[weights[0]][1]


def joined(*layers: Any, halve: bool = False) -> Product:
    """The layers' outputs, side by side. It holds their adapters as they are now."""
    adapted = [hasattr(type(x), "is_plain") and x.is_plain() and not _hooked(x) for x in layers]
    bases = [x.base_layer if lora else x for x, lora in zip(layers, adapted, strict=True)]
    matrices = [_frozen_matrix(base) for base in bases]
    if any(matrix is None for matrix in matrices):
        return lambda rows: _side_by_side([through(layer, rows) for layer in layers])
    product = _Joined(bases, matrices, halved(bases) if halve else None)
    downs, ups = [], []
    for layer, lora, matrix, part in zip(layers, adapted, matrices, product.parts, strict=True):
        pairs = [MERGED[matrix]] if product.packed is not None and matrix in MERGED else []
        if lora:
            down = layer.lora_A["default"].weight * layer.scaling["default"]
            pairs.append((down, layer.lora_B["default"].weight))
        for down, up in pairs:
            downs.append(down)
            ups.append(up)
            product.adapted.append(part)
    down = torch.cat(downs) if downs else None
    if torch.is_grad_enabled():
        return lambda rows: _Learning.apply(product, rows, down, *ups)
    return lambda rows: product(rows, down, ups)[0]


def _side_by_side(outputs: list[Tensor]) -> Tensor:
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]


class _Joined:
    """Frozen layers that write their `parts` of one output. Adapters add to the `adapted` ones."""

    def __init__(self, bases: list[Any], matrices: list[Any], packed: Any) -> None:
        self.bases, self.matrices, self.packed = bases, matrices, packed
        self.parts = [slice(*ends) for ends in pairwise(accumulate(map(len, matrices), initial=0))]
        self.adapted: list[slice] = []

    def __call__(
        self, rows: Tensor, down: Tensor | None, ups: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The output, and what each adapter made of the rows at its low rank."""
        if self.packed is not None:
            out = torch.ops.quantized.linear_dynamic_fp16.default(rows, self.packed)
        elif len(rows) <= FEW:
            out = _side_by_side([through(base, rows) for base in self.bases])
        else:
            out = rows.new_empty(len(rows), self.parts[-1].stop)
            for base, matrix, part in zip(self.bases, self.matrices, self.parts, strict=True):
                torch.mm(rows, matrix.T, out=out[:, part])
                if base.bias is not None:
                    out[:, part] += base.bias
        if down is None:
            return out, ()
        lows = F.linear(rows, down).split_with_sizes([up.shape[1] for up in ups], dim=1)
        for part, low, up in zip(self.adapted, lows, ups, strict=True):
            out[:, part].addmm_(low, up.T)
        return out, lows


class _Learning(Function):
    """A `_Joined` with its gradients, which are added up in place."""

    @staticmethod
    def forward(ctx: Any, product: _Joined, rows: Tensor, down: Tensor | None, *ups: Tensor) -> Any:
        out, lows = product(rows, down, ups)
        ctx.product = product
        ctx.save_for_backward(rows if ups else None, down, *ups, *lows)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor) -> Any:
        product, (rows, down, *rest) = ctx.product, ctx.saved_tensors
        ups, lows = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        terms = [(slope[:, p], m) for p, m in zip(product.parts, product.matrices, strict=True)]
        by_rows, by_down, by_ups = None, None, []
        if ups:
            slopes = [slope[:, part] for part in product.adapted]
            by_low = _side_by_side(list(map(torch.mm, slopes, ups)))
            by_ups = [(low.T @ each).T for low, each in zip(lows, slopes, strict=True)]
            by_down = by_low.T @ rows
            terms.append((by_low, down))
        if ctx.needs_input_grad[1]:
            by_rows = torch.mm(*terms[0])
            for term in terms[1:]:
                by_rows.addmm_(*term)
        return None, by_rows, by_down, *by_ups
