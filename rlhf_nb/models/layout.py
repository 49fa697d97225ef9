"""Arranging token sequences into forward passes that waste little work.

The packed layout writes many sequences into one row as a prefix tree: whatever they share at the
start is computed once, nothing is padded, and a 4-D mask lets each token see only its own past.
The padded layout, for architectures that reject such masks, batches sequences of similar length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix

import torch
from torch import Tensor


@dataclass
class Pass:
    """One forward pass. `paths[i]` lists where sequence i's tokens lie in the flattened output."""

    inputs: dict[str, Tensor]
    paths: dict[int, list[int]]


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean attention mask as numbers to add to the attention scores."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


@dataclass
class _Tree:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    branches: list[tuple[list[int], int, int]] = field(default_factory=list)  # past, start, end
    paths: dict[int, list[int]] = field(default_factory=dict)

    def add(self, index: int, sequence: list[int], past: list[int]) -> list[int]:
        start = len(self.tokens)
        self.tokens += sequence[len(past) :]
        self.positions += range(len(past), len(sequence))
        self.branches.append((past, start, len(self.tokens)))
        self.paths[index] = [*past, *range(start, len(self.tokens))]
        return self.paths[index]

    def to_pass(self, dtype: torch.dtype) -> Pass:
        allowed = torch.zeros(len(self.tokens), len(self.tokens), dtype=torch.bool)
        for past, start, end in self.branches:
            allowed[start:end, past] = True
            allowed[start:end, start:end] = True
        inputs = {
            "input_ids": torch.tensor([self.tokens]),
            "position_ids": torch.tensor([self.positions]),
            "attention_mask": additive(allowed.tril_()[None, None], dtype),
        }
        return Pass(inputs, self.paths)


def packed(sequences: Sequence[list[int]], budget: int, dtype: torch.dtype) -> Iterator[Pass]:
    """Passes of about `budget` tokens. Sorting brings sequences with a shared start together."""
    tree = _Tree()
    previous: list[int] = []
    path: list[int] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = len(commonprefix([previous, sequence]))
        new = len(sequence) - shared
        # A new pass must compute the shared start again, so a long one earns this pass more room.
        if tree.tokens and new and len(tree.tokens) + new > budget + 2 * shared:
            yield tree.to_pass(dtype)
            tree, shared = _Tree(), 0
        path, previous = tree.add(index, sequence, path[:shared]), sequence
    if tree.tokens:
        yield tree.to_pass(dtype)


def padded(sequences: Sequence[list[int]], budget: int) -> Iterator[Pass]:
    """Right-padded batches of about `budget` tokens, in which a repeated sequence appears once."""
    owners: dict[tuple[int, ...], list[int]] = {}
    for index, sequence in enumerate(sequences):
        owners.setdefault(tuple(sequence), []).append(index)
    waiting = sorted(owners, key=len, reverse=True)
    while waiting:
        width = len(waiting[0])
        size = max(1, budget // width)
        batch, waiting = waiting[:size], waiting[size:]
        lengths = torch.tensor([len(ids) for ids in batch])
        inputs = {
            "input_ids": torch.tensor([[*ids, *[0] * (width - len(ids))] for ids in batch]),
            "attention_mask": (torch.arange(width) < lengths[:, None]).long(),
        }
        paths = {
            index: list(range(row * width, row * width + len(ids)))
            for row, ids in enumerate(batch)
            for index in owners[ids]
        }
        yield Pass(inputs, paths)
