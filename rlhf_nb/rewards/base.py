"""The one reward interface, and the ways to build on it."""

import inspect
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from rlhf_nb.errors import InputError, nearest
from rlhf_nb.models import Samples
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.records import Row


class Reward:
    """Wraps `function(prompts, replies)`, which returns a score for each reply.

    A further argument of the function receives the rows' column of that name, as a list;
    `**columns` receives them all. Rewards can be added, and multiplied by a number.
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function = function
        self.name: str = name or str(getattr(function, "__name__", "reward"))
        arguments = list(inspect.signature(function).parameters.values())
        self._taken = {p.name for p in arguments[:2] if p.kind is p.POSITIONAL_OR_KEYWORD}
        self._extra = [p for p in arguments if p.name not in self._taken]

    def __repr__(self) -> str:
        return f"<reward: {self.name}>"

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[str], replies: Sequence[str], rows: Sequence[Row] = ()
    ) -> Float[Tensor, " batch"]:
        if not replies:
            return torch.zeros(0)
        try:
            result = self.function(list(prompts), list(replies), **self._columns(rows))
            scores = torch.as_tensor(result if hasattr(result, "shape") else list(result))
            scores = scores.float().cpu()
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The reward {self.name} failed: {type(error).__name__}: {error}"
            ) from error
        if scores.shape != (len(replies),):
            raise InputError(
                f"The reward {self.name} gave scores of shape {list(scores.shape)} "
                f"for {len(replies)} replies."
            )
        if not scores.isfinite().all():
            bad = int((~scores.isfinite()).nonzero()[0])
            raise InputError(
                f"The reward {self.name} gave {scores[bad].item()} for the reply {replies[bad]!r}."
            )
        return scores

    def _columns(self, rows: Sequence[Row]) -> dict[str, list[Any]]:
        names = {name for row in rows for name in row} - self._taken
        if not any(p.kind is p.VAR_KEYWORD for p in self._extra):
            names &= {p.name for p in self._extra if p.kind is not p.POSITIONAL_ONLY}
        return {name: [row.get(name) for row in rows] for name in names}

    def of(self, samples: Samples) -> Float[Tensor, " batch"]:
        """The scores of samples. A reward reads text, so it may use any tokenizer of its own."""
        return self(samples.prompts, samples.replies, samples.rows).to(samples.device)

    def then(self, change: Callable[[Tensor], Tensor], name: str | None = None) -> "Reward":
        """This reward, with its scores passed through a function."""
        return over_rows(lambda *batch: change(self(*batch)), name or self.name)

    def __add__(self, other: "Reward") -> "Reward":
        return over_rows(lambda *batch: self(*batch) + other(*batch), f"{self.name} + {other.name}")

    def __rmul__(self, weight: float) -> "Reward":
        return self.then(lambda scores: weight * scores, f"{weight:g} × {self.name}")

    __mul__ = __rmul__

    def delta(self) -> "Reward":
        """The score minus that of the row's own `reply`, which takes out how easy the prompt is."""

        def score(prompts: list[str], replies: list[str], rows: list[Row]) -> Tensor:
            if any(row.get("reply") is None for row in rows):
                raise InputError("A delta reward needs a written reply in each row of the data.")
            both = self(prompts * 2, replies + [row["reply"] for row in rows], rows * 2)
            return both[: len(replies)] - both[len(replies) :]

        return over_rows(score, f"({self.name}) - the written reply's")


def over_rows(score: Callable[[list[str], list[str], list[Row]], Tensor], name: str) -> Reward:
    """A reward from `score(prompts, replies, rows)`, which can hand whole rows on to others."""

    def function(prompts: list[str], replies: list[str], /, **columns: list[Any]) -> Tensor:
        rows = [{key: values[i] for key, values in columns.items()} for i in range(len(replies))]
        return score(prompts, replies, rows)

    return Reward(function, name)


def classifier_reward(model: Classifier, name: str = "reward model") -> Reward:
    """A trained reward model as a reward."""

    def score(prompts: list[str], replies: list[str]) -> Tensor:
        texts = zip(prompts, replies, strict=True)
        return model.score_ids([model.encode(prompt, [reply])[0][0] for prompt, reply in texts])

    return Reward(score, name)


def load_function(spec: str) -> Reward:
    """The reward named by `file.py:function`. Loading it runs the file."""
    path, _, name = spec.rpartition(":")
    try:
        found = {k: v for k, v in runpy.run_path(path).items() if callable(v)}
    except Exception as error:
        raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    if name not in found:
        hint = f" Did you mean {nearest(name, found)!r}?" if found else ""
        raise InputError(f"{path} has no function {name!r}.{hint}")
    return Reward(found[name], f"{Path(path).name}:{name}")
