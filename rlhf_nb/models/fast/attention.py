"""Attention over a prefix tree, in which each token sees the tokens on its own path.

A mask over a whole packed row would cost the row's length squared. So tokens are taken in groups,
and each group is shown only the keys that one of its members sees.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "prefix_tree"  # as transformers knows it. Given no `sight`, it is transformers' own sdpa


@dataclass
class Store:
    """The keys and values of a growing tree. The next pass writes its own from `size` on."""

    layers: dict[int, Float[Tensor, "node 2 head width"]] = field(default_factory=dict)
    size: int = 0
    room: int = 0  # nodes to set aside at first

    def add(self, layer: int, new: Tensor) -> Tensor:
        end, old = self.size + len(new), self.layers.get(layer, new[:0])
        if len(old) < end:
            self.layers[layer] = new.new_empty(
                self.room if end <= self.room else end + end // 4, *new.shape[1:]
            )
            self.layers[layer][: self.size] = old[: self.size]
        self.layers[layer][self.size : end] = new
        return self.layers[layer]


@dataclass
class _Tiles:
    """Groups with about as many keys, which are computed in one call."""

    queries: Int[Tensor, " group*query"]
    keys: Int[Tensor, " group*key"]
    mask: Float[Tensor, "group 1 row key"]


class Sight:
    """What the tokens of one pass see.

    `paths[i]` ends in token i's own node, and repeats its first node on the left as padding.
    `groups` share the tokens out. Without a `store`, the nodes are the tokens themselves.
    """

    def __init__(
        self,
        paths: Int[Tensor, "token depth"],
        groups: Sequence[Sequence[int]],
        store: Store | None = None,
    ) -> None:
        width = max(map(len, groups))
        self.queries = torch.tensor([[*g, *[g[0]] * (width - len(g))] for g in groups])
        self.paths, self.store = paths, store
        self.rotation: tuple[Tensor, Tensor] | None = None  # of the positions, for `lean.py`
        self._plans: dict[tuple[Any, ...], tuple[list[_Tiles], Tensor]] = {}

    def attend(
        self,
        layer: int,
        query: Float[Tensor, "token head width"],
        key: Float[Tensor, "token key_head width"],
        value: Float[Tensor, "token key_head width"],
        scale: float | None,
        window: int | None = None,
    ) -> Float[Tensor, "token head width"]:
        both = torch.stack([key, value], dim=1)
        if self.store:
            both = self.store.add(layer, both)
        heads, repeats, width = key.shape[1], query.shape[1] // key.shape[1], key.shape[2]
        tiles, where = self.plan(window, repeats, value)
        outputs = []
        for tile in tiles:
            groups = len(tile.mask)
            # The query heads that share a key head become further rows, so no key is repeated.
            asking = query.index_select(0, tile.queries).view(groups, -1, heads, repeats * width)
            rows = asking.transpose(1, 2).reshape(groups, heads, -1, width)
            shown = both.index_select(0, tile.keys).view(groups, -1, 2, heads, width)
            keys, values = shown.transpose(1, 3).unbind(2)
            got = F.scaled_dot_product_attention(rows, keys, values, tile.mask, scale=scale)
            outputs.append(got.unflatten(2, (-1, repeats)).transpose(1, 2).flatten(0, 1))
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return joined.index_select(0, where).view(query.shape)

    def plan(self, window: int | None, repeats: int, like: Tensor) -> tuple[list[_Tiles], Tensor]:
        """The tiles, and where each token lies in their joined output. Layers share a plan."""
        kind = window, repeats, like.dtype, like.device
        if kind not in self._plans:
            self._plans[kind] = self._plan(*kind)
        return self._plans[kind]

    def _plan(
        self, window: int | None, repeats: int, dtype: torch.dtype, device: torch.device
    ) -> tuple[list[_Tiles], Tensor]:
        seen = self.paths[:, -(window or 0) :][self.queries]
        nodes = seen.flatten(1)
        used = torch.zeros(len(seen), int(seen.max()) + 1, dtype=torch.int32).scatter_(1, nodes, 1)
        counted = used.cumsum_(dim=1)
        columns, counts = counted.gather(1, nodes).long() - 1, counted[:, -1]
        width = int(counts.max())
        keys = nodes.new_zeros(len(seen), width).scatter_(1, columns, nodes)
        mask = torch.full((*self.queries.shape, width), -torch.inf, dtype=dtype)
        mask.scatter_(2, columns.view_as(seen), 0)
        tiles, order = [], []
        for size in (counts // 64).unique():
            alike = counts // 64 == size
            width = int(counts[alike].max())
            rows = mask[alike, None, :, :width].to(device).repeat_interleave(repeats, dim=2)
            order.append(self.queries[alike].flatten())
            shown = keys[alike, :width].flatten()
            tiles.append(_Tiles(order[-1].to(device), shown.to(device), rows))
        return tiles, places(torch.cat(order), len(self.paths)).to(device)


def places(index: Int[Tensor, " entry"], count: int) -> Int[Tensor, " count"]:
    """For each of 0 to `count` - 1, the last place at which it stands in `index`."""
    return index.new_zeros(count).scatter_reduce_(0, index, torch.arange(len(index)), "amax")


def _attend(
    module: Any,
    query: Float[Tensor, "batch head token width"],
    key: Float[Tensor, "batch key_head token width"],
    value: Float[Tensor, "batch key_head token width"],
    *args: Any,
    sight: Sight | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "batch token head width"], None]:
    if sight is None:
        return sdpa_attention_forward(module, query, key, value, *args, **options)
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    scale, window = options.get("scaling"), options.get("sliding_window")
    return sight.attend(module.layer_idx, query, key, value, scale, window)[None], None


def install(model: Any) -> None:
    """Put it in the place of sdpa. Gemma 2 caps its attention's logits, and so keeps its own."""
    config = model.config
    if config._attn_implementation == "sdpa" and not vars(config).get("attn_logit_softcapping"):
        for part in model.modules():  # a block that PEFT saved whole has its own config
            if isinstance(own := vars(part).get("config"), type(config)):
                own._attn_implementation = NAME


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
