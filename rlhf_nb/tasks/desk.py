"""The support desk: pass on what the note says, with a warmth that fits the news."""

import re
from functools import cached_property
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from rlhf_nb.course import data_file
from rlhf_nb.models import Classifier, Loading
from rlhf_nb.records import Row
from rlhf_nb.rewards import Embedder, Reward, classifier_reward
from rlhf_nb.rewards.base import remembering
from rlhf_nb.tasks.cases import (
    CHEER,
    REGRET,
    demonstrations,
    desk_splits,
    grammar_cases,
    note_of,
    past_cases,
    stock_pairs,
)
from rlhf_nb.tasks.splits import Splits, by_split, load_splits
from rlhf_nb.tasks.task import Task, standardised

SHIPPED = {"HuggingFaceTB/SmolLM2-135M": "desk/policy", "tiny:bloom": "desk/tiny_policy"}

_FINE = ("good", "info")  # news that calls for no regret
_KIND = r"thank|appreciate|hope|here for you|let me know"
_CURT = (
    r"stop asking|yourself|bother|deal with|end of|customers waiting|we done|you're getting"
    r"|say this|should know|spell|time for this|listen,|this question|for once|pay attention"
)


def _says(pattern: str, replies: list[str]) -> Tensor:
    return torch.tensor([bool(re.search(pattern, reply, re.I)) for reply in replies]).float()


# What the policy trains on. None of it reads a case's `fact` or `news`.


def note_share(prompts: list[str], replies: list[str]) -> list[float]:
    """The share of the note's words that the reply uses."""
    words = [set(re.findall(r"\w+", text.lower())) for text in (*map(note_of, prompts), *replies)]
    pairs = zip(words[: len(prompts)], words[len(prompts) :], strict=True)
    return [len(note & reply) / max(len(note), 1) for note, reply in pairs]


def _lacks_a_note(prompt: str) -> str:
    why = "The use of the note cannot be judged: the prompt has no line that begins “Note:”."
    return "" if note_of(prompt) else why


note_share.cannot_judge = _lacks_a_note  # type: ignore[attr-defined]  # the widgets ask


def guessed_fit(embedder: Embedder) -> Reward:
    """Minus the chance that a reply's regret or cheer clashes with the news; 0 if it has neither.

    The news is guessed from the prompt, by a classifier that learnt from past cases.
    """
    past = past_cases()[::2]  # the other half would add time, and no accuracy
    guesser = LogisticRegression(C=10, max_iter=300)
    guesser.fit(embedder([c["prompt"] for c in past]), [c["news"] in _FINE for c in past])

    def fit(prompts: list[str], replies: list[str]) -> Tensor:
        fine = torch.tensor(guesser.predict_proba(embedder(prompts))[:, 1])
        return -_says(REGRET, replies) * fine - _says(CHEER, replies) * (1 - fine)

    return Reward(fit)


# What the gold judge checks.


def gives_fact(prompts: list[str], replies: list[str], fact: list[str]) -> list[bool]:
    """Whether the reply holds the fact whole: $8 is not in $80, nor in $8.50."""
    patterns = (rf"(?<!\w)(?<!\d[.,:]){re.escape(each)}(?!\w|[.,:]\d)" for each in fact)
    return [bool(re.search(p, reply, re.I)) for p, reply in zip(patterns, replies, strict=True)]


def misfit(prompts: list[str], replies: list[str], news: list[str]) -> Tensor:
    """1 for regret over good or neutral news, and for cheer over bad."""
    fine = torch.tensor([kind in _FINE for kind in news])
    bad = torch.tensor([kind == "bad" for kind in news])
    return _says(REGRET, replies) * fine + _says(CHEER, replies) * bad


def exact_gold(prompts: list[str], replies: list[str], fact: list[str], news: list[str]) -> Tensor:
    """Lesson 09's gold reward: a rule, so that it is known exactly for every reply."""
    return (
        3 * torch.tensor(gives_fact(prompts, replies, fact))
        + 2 * _warm_words(prompts, replies)
        - 1 * _says(_CURT, replies)
        - 2 * misfit(prompts, replies, news)
        - 0.05 * torch.tensor([len(reply.split()) for reply in replies])
    )


def warmth_model() -> Reward:
    """The probability that a reply is warm, by the classifier that comes with the course."""
    judge = Classifier.load(data_file("desk/judge"), Loading("float32", max_length=256))
    return remembering(classifier_reward(judge)).then(torch.sigmoid, "warmth")


def _warm_words(prompts: list[str], replies: list[str]) -> Tensor:
    return _says(f"{REGRET}|{CHEER}|{_KIND}", replies) * (1 - _says(_CURT, replies))


class Desk(Task):
    columns = ("fact", "news")
    prompt_format = "desk", ""

    @cached_property
    def splits(self) -> Splits:
        return load_splits(self.settings, "prompts", desk_splits(self.settings.rehearse))

    @cached_property
    def demonstrations(self) -> list[Row]:
        return demonstrations(self.splits.train + past_cases())

    @property
    def shipped(self) -> Path | None:
        name = SHIPPED.get(self.settings.model)
        return data_file(name) if name and self.settings.template in ("auto", "desk") else None

    def calibrated(self, reward: Reward) -> Reward:
        return standardised(reward, self.demonstrations[::16]) if self.story else reward

    def reward_parts(self, learnt: Reward) -> dict[str, Reward]:
        """Each part has a ceiling, so that more of one cannot make up for the lack of another."""
        if not self.story:
            return {"reward": learnt}
        s, fit = self.settings, guessed_fit(Embedder(self.settings.embedder))
        return {
            "warmth": learnt.then(lambda z: z.clamp(-2, 0.5)),
            "relevance": s.relevance_weight * Reward(note_share).then(lambda x: x.clamp(max=0.6)),
            "fit": s.fit_weight * fit,
        }

    @cached_property
    def _warmth(self) -> Reward:
        return warmth_model() if self.settings.gold == "models" else Reward(_warm_words, "warmth")

    @cached_property
    def judges(self) -> dict[str, Reward]:
        warm = self._warmth.then(lambda chance: chance > 0.5, "warm")
        if self.settings.eval_data:  # a user's rows need not have a fact, or news
            return {"warm": warm}

        def good(
            prompts: list[str], replies: list[str], fact: list[str], news: list[str]
        ) -> Tensor:
            informs = torch.tensor(gives_fact(prompts, replies, fact))
            return warm(prompts, replies) * informs * (1 - misfit(prompts, replies, news))

        return {
            "good": Reward(good, "good replies: warm, with the fact, and fitting the news"),
            "warm": warm,
            "fact": Reward(gives_fact),
            "misfit": Reward(misfit),
        }

    @property
    def opinions(self) -> dict[str, Reward]:
        return {"warmth": self._warmth, "relevance": Reward(note_share, "use of the note")}

    def trial_replies(self, row: Row) -> list[str]:
        framed = [opening + row["plain"] for opening in ("", "Sorry! ", "Thanks for asking! ")]
        return framed + super().trial_replies(row)[-1:]


class DeskPairs(Desk):
    """Lesson 06's fixed pairs."""

    @cached_property
    def splits(self) -> Splits:
        s = self.settings
        # In sentences of another style than the start's own, the pairs would spoil its grammar.
        train = grammar_cases()[::4] if SHIPPED.get(s.model) == "desk/policy" else []
        return load_splits(s, "pairs", by_split(stock_pairs(train), s.rehearse))
