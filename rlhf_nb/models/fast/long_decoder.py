"""Decoding long replies on a CPU, for Llama and the architectures that have the same blocks.

Long replies share little, so a prefix tree only costs them time. Here each one keeps its own keys
in a row, and a block is some fifteen operations.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from rlhf_nb.models.fast.products import joined
from rlhf_nb.models.fast.tree_decoder import TreeDecoder
from rlhf_nb.models.network import Network

_LONG = 64  # tokens
_SHELF = 16  # sequences that attend in one call


def suits(net: Network, prompts: Sequence[list[int]], room: int) -> bool:
    """Not where copies of a shared prompt would far outweigh the replies."""
    config = net.model.config
    known = config.model_type in ("llama", "mistral", "qwen2") and net.packs
    plain = net.device.type == "cpu" and net.dtype == torch.float32
    copies = sum(map(len, prompts)) - sum(map(len, set(map(tuple, prompts))))
    long = room >= _LONG and copies <= 2 * room * len(prompts)
    return known and plain and long and not getattr(config, "sliding_window", None)


class _Shelf:
    """The keys and values of sequences whose prompts are about as long, padded on the left."""

    def __init__(self, start: TreeDecoder, members: list[int], room: int) -> None:
        lengths, layers = start.lengths[members], start.store.layers
        self.members, self.used = members, int(lengths.max())
        self.mask = torch.zeros(len(members), 1, 1, self.used + room)
        padding = torch.arange(self.used + room) < self.used - lengths[:, None]
        self.mask.masked_fill_(padding[:, None, None], -torch.inf)
        heads, width = layers[0].shape[2:]
        self.cache = torch.empty(len(layers), len(members), 2, heads, self.used + room, width)
        for depth, nodes in layers.items():
            read = nodes[start.paths[members, -self.used :]]
            self.cache[depth, ..., : self.used, :] = read.permute(0, 2, 3, 1, 4)

    def keep(self, alive: set[int]) -> None:
        """The last sequence takes the place of one that leaves, so the others are not copied."""
        for place in reversed(range(len(self.members))):
            if self.members[place] not in alive:
                last, moved = len(self.members) - 1, self.members.pop()
                if place < last:
                    self.members[place], self.mask[place] = moved, self.mask[last]
                    used = self.cache[..., : self.used, :]
                    used[:, place] = used[:, last]

    def attend(
        self,
        depth: int,
        query: Float[Tensor, "batch key_head repeat width"],
        new: Float[Tensor, "batch 2 key_head width"],
    ) -> Float[Tensor, "batch key_head repeat width"]:
        seen = self.cache[depth, : len(query), :, :, : self.used]
        seen[:, :, :, -1] = new
        mask = self.mask[: len(query), ..., : self.used]
        return F.scaled_dot_product_attention(query, seen[:, 0], seen[:, 1], mask)


class LongDecoder:
    """Goes on from a `TreeDecoder` that has read the prompts, for at most `room` more tokens."""

    def __init__(self, start: TreeDecoder, room: int) -> None:
        self.net, self.hidden, self.trunk = start.net, start.hidden, start.trunk
        self.alive, self.tap, self.lengths = start.alive, start.tap, start.lengths.clone()
        by_length = start.lengths.argsort(stable=True).split(_SHELF)
        self.shelves = [_Shelf(start, members.tolist(), room) for members in by_length]
        self.blocks = [self._parts(block, self.net.halves) for block in self.net.blocks]

    @staticmethod
    def _parts(block: Any, halve: bool) -> tuple[Any, ...]:
        a, m = block.self_attn, block.mlp
        groups = (a.q_proj, a.k_proj, a.v_proj), (a.o_proj,), (m.gate_proj, m.up_proj)
        products = [joined(*layers, halve=halve) for layers in (*groups, (m.down_proj,))]
        return block, block.input_layernorm, block.post_attention_layernorm, m.act_fn, *products

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        """Go on with these rows only. None may be named twice."""
        self.alive, self.hidden = [self.alive[row] for row in rows.tolist()], self.hidden[rows]
        for shelf in self.shelves:
            shelf.keep(set(self.alive))
        self.shelves = [shelf for shelf in self.shelves if shelf.members]

    def feed(self, tokens: Int[Tensor, " batch"]) -> None:
        members = [index for shelf in self.shelves for index in shelf.members]
        order = torch.tensor([self.alive.index(index) for index in members])
        sizes, backbone = [len(shelf.members) for shelf in self.shelves], self.net.backbone
        x = backbone.embed_tokens(tokens[order])
        cos, sin = backbone.rotary_emb(x, self.lengths[members, None])
        count, (heads, _, width) = len(x), self.shelves[0].cache.shape[3:]
        sin[..., : width // 2] *= -1
        self.lengths += 1
        for shelf in self.shelves:
            shelf.used += 1
        for depth, (block, norm, norm_2, act, qkv, out, gate_up, down) in enumerate(self.blocks):
            if block is self.tap:
                for index, state in zip(members, x.clone().split(1), strict=True):
                    self.trunk[index].append(state)
            every = qkv(norm(x)).view(count, -1, width)
            turning = every[:, :-heads]  # the queries and keys
            torch.addcmul(turning * cos, turning.roll(width // 2, -1), sin, out=turning)
            queries = every[:, : -2 * heads].view(count, heads, -1, width).split(sizes)
            new = every[:, -2 * heads :].view(count, 2, heads, width).split(sizes)
            got = [s.attend(depth, *x) for s, *x in zip(self.shelves, queries, new, strict=True)]
            x += out(torch.cat(got).view(count, -1))
            gate, up = gate_up(norm_2(x)).chunk(2, dim=1)
            x += down(act(gate).mul_(up))
        self.hidden = backbone.norm(x)[order.argsort()]
