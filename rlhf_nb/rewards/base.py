"""The one reward interface, and the ways to build on it."""

import functools
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from rlhf_nb import notices
from rlhf_nb.errors import InputError, nearest
from rlhf_nb.models import Samples
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.records import Row
from rlhf_nb.rewards.calling import IDS, Caller


class Reward:
    """Wraps `function(prompts, replies)`, or one written for TRL, which scores each reply.

    A further argument of the function receives the rows' column of that name, as a list;
    `**columns` receives them all. A score of None counts as 0. `models` names those that score.
    Rewards can be added, and multiplied by a number.
    """

    compares = False  # True if it only ranks the replies to one prompt against each other
    unit = 1.0  # what a gap of 1 was worth before the scores were standardised

    def __init__(
        self, function: Callable[..., Any], name: str | None = None, models: Sequence[str] = ()
    ) -> None:
        self.function, self.models, self._call = function, list(models), Caller(function)
        self.name: str = name or str(getattr(function, "__name__", "reward"))

    def __repr__(self) -> str:
        return f"<reward: {self.name}>"

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[str], replies: Sequence[str], rows: Sequence[Row] = ()
    ) -> Float[Tensor, " batch"]:
        if not replies:
            return torch.zeros(0)
        try:
            result = self._call(list(prompts), list(replies), rows)
            scores = torch.as_tensor(result if torch.is_tensor(result) else self._filled([*result]))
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

    def _filled(self, scores: list[Any]) -> list[Any]:
        if abstained := sum(score is None for score in scores):
            counts = notices.rewards.setdefault(self.name, {})
            counts["abstained"] = counts.get("abstained", 0) + abstained
        return [0.0 if s is None else s.tolist() if hasattr(s, "tolist") else s for s in scores]

    def of(self, samples: Samples) -> Float[Tensor, " batch"]:
        """The scores of samples. A reward reads text, so it may use any tokenizer of its own."""
        rows = [sample.row | {IDS: sample.reply_ids} for sample in samples]
        return self(samples.prompts, samples.replies, rows).to(samples.device)

    def then(self, change: Callable[[Tensor], Tensor], name: str | None = None) -> "Reward":
        """This reward, with its scores passed through a function."""
        return over_rows(lambda *batch: change(self(*batch)), name or self.name, self.models)

    def __add__(self, other: "Reward") -> "Reward":
        name, models = f"{self.name} + {other.name}", self.models + other.models
        return over_rows(lambda *batch: self(*batch) + other(*batch), name, models)

    def __rmul__(self, weight: float) -> "Reward":
        return self.then(lambda scores: weight * scores, f"{weight:g} × {self.name}")

    __mul__ = __rmul__

    def delta(self) -> "Reward":
        """The score minus that of the row's own `reply`, which takes out how easy the prompt is."""

        def score(prompts: list[str], replies: list[str], rows: list[Row]) -> Tensor:
            if any(row.get("reply") is None for row in rows):
                raise InputError("A delta reward needs a written reply in each row of the data.")
            written = [row | {IDS: None} for row in rows]
            both = self(prompts * 2, replies + [row["reply"] for row in rows], rows + written)
            return both[: len(replies)] - both[len(replies) :]

        return over_rows(score, f"({self.name}) - the written reply's", self.models)


def over_rows(
    score: Callable[[list[str], list[str], list[Row]], Tensor],
    name: str,
    models: Sequence[str] = (),
) -> Reward:
    """A reward from `score(prompts, replies, rows)`, which can hand whole rows on to others."""

    def function(prompts: list[str], replies: list[str], /, **columns: list[Any]) -> Tensor:
        rows = [{key: values[i] for key, values in columns.items()} for i in range(len(replies))]
        return score(prompts, replies, rows)

    return Reward(function, name, models)


def classifier_reward(model: Classifier, name: str = "reward model") -> Reward:
    """A trained reward model as a reward."""

    def score(prompts: list[str], replies: list[str]) -> Tensor:
        texts = zip(prompts, replies, strict=True)
        return model.score_ids([model.encode(prompt, [reply])[0][0] for prompt, reply in texts])

    return Reward(score, name, [model.source])


def remembering(reward: Reward) -> Reward:
    """A fixed reward of the texts alone, which several measures can ask at the cost of one."""
    score = functools.lru_cache(1)(reward)
    return Reward(
        lambda prompts, replies: score(tuple(prompts), tuple(replies)).clone(),
        reward.name,
        reward.models,
    )


def load_function(spec: str, tokenise: Callable[[str], list[int]] | None = None) -> Reward:
    """The reward named by `file.py:name`: a function, or a list of them to add. It runs the file.

    `tokenise` gives `completion_ids` for replies that no policy drew.
    """
    path, _, name = spec.rpartition(":")
    try:
        found = _run_in_project(Path(path).resolve())
    except Exception as error:
        raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    several = isinstance(found.get(name), list | tuple)
    functions: list[Any] = found[name] if several else [found.get(name)]
    if not functions or not all(map(callable, functions)):
        others = [key for key, value in found.items() if callable(value)]
        hint = f" Did you mean {nearest(name, others)!r}?" if others else ""
        raise InputError(f"{path} has no function {name!r}.{hint}")
    rewards = [Reward(f, None if several else f"{Path(path).name}:{name}") for f in functions]
    for reward in rewards:
        reward._call.tokenise = tokenise
    return sum(rewards[1:], rewards[0])


def _run_in_project(file: Path) -> dict[str, Any]:
    """Run a file as a module, which can import its neighbours, its package and its project."""
    root = file.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    for folder in map(str, (root, file.parent, Path.cwd())):
        if folder not in sys.path:
            sys.path.append(folder)
    package = ".".join(file.parent.relative_to(root).parts)
    return runpy.run_path(str(file), run_name=f"{package}.{file.stem}" if package else None)
