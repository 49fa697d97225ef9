"""Decoding on a prefix tree. Replies share their prompt and, until they part, each other's work."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from rlhf_nb.models.fast.attention import Sight, Store
from rlhf_nb.models.fast.layout import distinct, in_one_row, packed
from rlhf_nb.models.fast.lean import halving
from rlhf_nb.models.fast.products import Product
from rlhf_nb.models.network import Network, inputs_of

_GROUP = 16  # tokens that attend together, if they follow the same prompt
_FEW = 256  # tokens in a pass. With more, float32 weights are as quick as halved ones
_USUAL_REPLY = 20  # tokens; the store grows if replies are longer
_USUAL_TOP = 4  # blocks of a frozen model that are not remembered, since a copy may train them


@dataclass
class _Read:
    """What the first `depth` blocks made of a batch of prompts."""

    depth: int
    layers: dict[int, Tensor]
    states: list[Tensor]  # for each pass


class PromptMemory:
    """Keeps a frozen trunk's work on the latest prompts, for all policies that share that trunk."""

    def __init__(self, room: int = 300_000_000) -> None:
        self.room = room  # bytes
        self._owner: object = None
        self._kept: OrderedDict[Hashable, _Read] = OrderedDict()

    @staticmethod
    def depth_for(net: Network) -> int:
        if net.frozen_blocks is not None:
            return net.frozen_blocks
        trains = any(weight.requires_grad for weight in net.parameters())
        return 0 if trains else max(len(net.blocks) - _USUAL_TOP, 0)

    def find(self, net: Network, prompts: Sequence[list[int]]) -> _Read | None:
        if net.trunk_owner is not self._owner:  # what is kept is of no more use
            self._owner, self._kept = net.trunk_owner, OrderedDict()
        return self._kept.get(self._key(net, prompts))

    def keep(self, net: Network, prompts: Sequence[list[int]], store: Store, read: _Read) -> None:
        if sum(layer[: store.size].nbytes for layer in read.layers.values()) > self.room:
            return
        read.layers = {depth: layer[: store.size].clone() for depth, layer in read.layers.items()}
        self._kept[self._key(net, prompts)] = read
        while sum(x.nbytes for r in self._kept.values() for x in r.layers.values()) > self.room:
            self._kept.popitem(last=False)

    def _key(self, net: Network, prompts: Sequence[list[int]]) -> Hashable:
        depth = self.depth_for(net)
        trunk = net.transformer.get_input_embeddings(), *net.blocks[:depth]
        edits = sum(weight._version for part in trunk for weight in part.parameters())
        return depth, edits, net.pass_tokens, tuple(map(tuple, prompts))


class TreeDecoder:
    """The steps of `PaddedDecoder`. A sequence is a path of nodes, whose keys lie in one store."""

    def __init__(
        self,
        net: Network,
        prompts: Sequence[list[int]],
        keep_trunk: bool = False,
        memory: PromptMemory | None = None,
    ) -> None:
        room = sum(map(len, set(map(tuple, prompts)))) + _USUAL_REPLY * len(prompts)
        self.net, self.store = net, Store(room=room)
        self.tap = net.blocks[net.frozen_blocks] if keep_trunk and net.frozen_blocks else None
        self.alive = list(range(len(prompts)))
        self.trunk: dict[int, list[Tensor]] = {}
        self._products: dict[nn.Module, Product] = {}
        self.lengths = torch.tensor([len(prompt) for prompt in prompts])
        self.paths, self._hidden = self._start(prompts, memory)
        self.prompt_ends = self.paths[:, -1]
        self._waiting = torch.zeros(len(prompts), 0, dtype=torch.long)  # fed, and not yet run

    @property
    def hidden(self) -> Float[Tensor, "batch hidden"]:
        if self._waiting.numel():
            self._run(self._waiting[:, :0])
        return self._hidden

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        rows = rows.cpu()
        self.paths, self.lengths = self.paths[rows], self.lengths[rows]
        self.prompt_ends, self._waiting = self.prompt_ends[rows], self._waiting[rows]
        self._hidden = self._hidden[rows]
        self.alive = [self.alive[row] for row in rows.tolist()]

    def feed(self, tokens: Int[Tensor, " batch"]) -> None:
        """The tokens are run when needed, so they can share `peek`'s pass."""
        if self._waiting.numel():
            self._run(self._waiting[:, :0])
        self._waiting = tokens.cpu()[:, None]

    def peek(self, candidates: Int[Tensor, "batch k"]) -> Float[Tensor, "batch k hidden"]:
        return self._run(candidates.cpu())

    def _run(self, candidates: Int[Tensor, "batch k"]) -> Float[Tensor, "batch k hidden"]:
        """One pass for the waiting tokens, which stay, and for any candidates, which do not."""
        (batch, k), size = candidates.shape, self.store.size
        rows = fed = torch.arange(0)  # a row for each new node, and each row's new node
        tokens = self._waiting.flatten()
        if len(tokens):
            rows, fed = distinct(torch.stack([self.paths[:, -1], tokens], dim=1))
            self.paths = torch.cat([self.paths, size + fed[:, None]], dim=1)
            self.lengths, tokens = self.lengths + 1, tokens[rows]
        staying = len(rows)
        rows = torch.cat([rows, torch.arange(batch).repeat_interleave(k)])
        # A node that stays already ends its path, so that is padded on the left instead.
        paths = torch.cat([self.paths[rows], size + torch.arange(len(rows))[:, None]], dim=1)
        paths[:staying] = torch.cat([paths[:staying, :1], paths[:staying, :-1]], dim=1)
        positions = self.lengths[rows] - (torch.arange(len(rows)) < staying).long()
        sight = Sight(paths, _groups(self.prompt_ends[rows].tolist(), k), self.store)
        inputs = in_one_row(torch.cat([tokens, candidates.flatten()]), positions, sight)
        few = self.net.halves and len(rows) <= _FEW
        with inputs_of(self.tap) as seen, halving(self._products if few else None):
            hidden = self.net.forward_backbone(**inputs)[0]
        if staying:
            self.store.size += staying
            self._hidden, self._waiting = hidden[fed], self._waiting[:, :0]
            for index, node in zip(self.alive, fed.tolist(), strict=True) if seen else ():
                self.trunk[index].append(seen[0][0, node : node + 1])
        return hidden[staying:].unflatten(0, (batch, k))

    def _start(
        self, prompts: Sequence[list[int]], memory: PromptMemory | None
    ) -> tuple[Tensor, Tensor]:
        """Run the prompts, or only their top blocks. Returns their paths and their last states."""
        net, store = self.net, self.store
        depth = memory.depth_for(net) if memory else 0
        known = memory.find(net, prompts) if memory else None
        store.layers = dict(known.layers) if known else {}  # full, so copied before it is added to
        paths: dict[int, list[int]] = {}
        hidden: dict[int, Tensor] = {}
        with inputs_of(self.tap or (net.blocks[depth] if depth else None)) as seen:
            for number, one in enumerate(packed(prompts, net.pass_tokens, store)):
                top = net.above(depth, known.states[number]) if known else None
                ends = torch.tensor([path[-1] for path in one.paths.values()])
                hidden.update(zip(one.paths, net.states_at(ends, one, top), strict=True))
                for index, path in one.paths.items():
                    paths[index] = [store.size + node for node in path]
                    if self.tap:
                        self.trunk[index] = [seen[-1][0, path]]
                store.size += one.inputs["input_ids"].numel()
        if memory and depth and not known:
            lower = {layer: store.layers[layer] for layer in range(depth)}
            memory.keep(net, prompts, store, _Read(depth, lower, seen))
        width, order = max(map(len, prompts)), range(len(prompts))
        padded = [paths[i][:1] * (width - len(paths[i])) + paths[i] for i in order]
        return torch.tensor(padded), torch.stack([hidden[i] for i in order])


def _groups(prompts: list[int], k: int) -> list[list[int]]:
    """Tokens that follow one prompt read its keys together."""
    after: dict[int, list[int]] = {}
    for token, prompt in enumerate(prompts):
        after.setdefault(prompt, []).append(token)
    size = max(_GROUP, k + 1)
    return [tokens[i : i + size] for tokens in after.values() for i in range(0, len(tokens), size)]
