"""Layers that compute what transformers' and PEFT's do, in fewer operations.

They act in float32 on a CPU, where a small model spends a third of its time between its products.
Anywhere else they hand over to the layer that they extend.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm

from rlhf_nb.models.fast.attention import Sight
from rlhf_nb.models.fast.gradients import Gate, Normalise
from rlhf_nb.models.fast.products import FEW, Product, joined, through

_SMALL = 120_000_000  # weights, which take half a gigabyte in float32
_PRODUCTS: ContextVar[dict[nn.Module, Product] | None] = ContextVar("products", default=None)


def make_lean(model: nn.Module) -> None:
    for module in model.modules():
        module.__class__ = _LEAN.get(type(module), type(module))


def _suits(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


@contextmanager
def halving(products: dict[nn.Module, Product] | None) -> Iterator[None]:
    """For a step of decoding: halve Llama's weights, and keep its `products` for the next step."""
    token = _PRODUCTS.set(products)
    try:
        yield
    finally:
        _PRODUCTS.reset(token)


def _times(rows: Tensor, *layers: nn.Module) -> Tensor:
    if (kept := _PRODUCTS.get()) is None:
        return joined(*layers)(rows)
    if layers[0] not in kept:
        kept[layers[0]] = joined(*layers, halve=True)
    return kept[layers[0]](rows)


class _RMSNorm(LlamaRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        if not _suits(hidden_states):
            return super().forward(hidden_states)
        if hidden_states.shape[:-1].numel() <= FEW:
            return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)
        return Normalise.apply(hidden_states, self.variance_epsilon) * self.weight


class _MLP(LlamaMLP):
    def forward(self, x: Tensor) -> Any:
        if not _suits(x) or self.config.hidden_act != "silu":
            return super().forward(x)
        both = _times(x.flatten(0, -2), self.gate_proj, self.up_proj)
        if both.requires_grad:
            gated = Gate.apply(both)
        else:
            gate, up = both.chunk(2, dim=1)
            gated = gate.sigmoid().mul_(gate).mul_(up)  # rounded as in `Gate`
        return _times(gated, self.down_proj).view_as(x)


class _Attention(LlamaAttention):
    def forward(self, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
        sight: Sight | None = options.get("sight")
        if sight is None or not _suits(hidden_states):
            return super().forward(hidden_states, *args, **options)
        rows, width = hidden_states.squeeze(0), self.head_dim
        if sight.rotation is None:  # the same in every block
            cos, sin = (each[0, :, None] for each in options["position_embeddings"])
            sight.rotation = cos, torch.cat([-sin[..., : width // 2], sin[..., width // 2 :]], -1)
        every = _times(rows, self.q_proj, self.k_proj, self.v_proj).view(len(rows), -1, width)
        heads, (cos, sin) = self.config.num_key_value_heads, sight.rotation
        both, value = every.split([every.shape[1] - heads, heads], dim=1)
        both = (both * cos).addcmul_(both.roll(width // 2, -1), sin)
        query, key = both.split([both.shape[1] - heads, heads], dim=1)
        got = sight.attend(self.layer_idx, query, key, value, self.scaling)
        return _times(got.flatten(1), self.o_proj)[None], None


class _Adapted:
    """The adapter's product is scaled and added in one operation, over any base layer."""

    def forward(self: Any, x: Tensor, *args: Any, **options: Any) -> Any:
        if args or options or not (_suits(x) and self.is_plain()):
            return super().forward(x, *args, **options)  # type: ignore[misc]
        rows = x.flatten(0, -2)
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        summed = through(self.base_layer, rows).addmm_(
            F.linear(rows, down), up.T, alpha=self.scaling["default"]
        )
        return summed if x.dim() == 2 else summed.view(*x.shape[:-1], -1)

    def is_plain(self: Any) -> bool:
        """Whether one adapter is at work, and a plain one, as `add_lora` makes."""
        unusual = self.training or self._disable_adapters or self.merged_adapters
        plain = not (unusual or self.lora_variant or self.lora_bias.get("default"))
        return plain and self._active_adapter == ["default"] and "default" in self.lora_A


class AdaptedLinear(_Adapted, lora.Linear): ...


_LEAN: dict[type, type] = {
    LlamaRMSNorm: _RMSNorm,
    LlamaMLP: _MLP,
    LlamaAttention: _Attention,
    lora.Linear: AdaptedLinear,
}

with suppress(Exception):  # without a bitsandbytes that works
    import bitsandbytes as bnb

    class _Adapted4bit(_Adapted, lora.Linear4bit): ...

    _LEAN[lora.Linear4bit] = _Adapted4bit

    class Linear4bit(bnb.nn.Linear4bit):
        """One that also holds its rounded weights in float32. See `keep_unpacked`."""

        @property
        def matrix(self: Any) -> Tensor | None:
            return self.unpacked if self.weight.data_ptr() == self.unpacked_from else None

        def forward(self: Any, x: Tensor) -> Any:
            if _suits(x) and self.matrix is not None:
                return F.linear(x, self.matrix, self.bias)
            return super().forward(x)


def keep_unpacked(model: Any) -> None:
    """Unpack a small model's 4-bit weights once. Doing so at every use costs a CPU a fifth more."""
    layers: list[Any] = [m for m in model.modules() if type(m) is bnb.nn.Linear4bit]
    if sum(layer.in_features * layer.out_features for layer in layers) <= _SMALL:
        for layer in layers:
            weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            layer.register_buffer("unpacked", weight.float(), persistent=False)
            layer.__class__, layer.unpacked_from = Linear4bit, layer.weight.data_ptr()
