"""Measuring a policy on prompts that it did not train on."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_nb.errors import InputError
from rlhf_nb.evaluation.draws import Drawn, KeptDraw
from rlhf_nb.maths import sequence_logprobs
from rlhf_nb.maths.intervals import mean_interval, share_interval
from rlhf_nb.models import Guide, LanguageModel, Samples, Sampling
from rlhf_nb.models.fast.tree_decoder import PromptMemory
from rlhf_nb.models.hardware import return_free_memory
from rlhf_nb.records import Row, prompt_key, write_jsonl
from rlhf_nb.rewards import Judge, Reward
from rlhf_nb.training.health import check_cut_off, warn_of_constant
from rlhf_nb.training.run import Run
from rlhf_nb.training.stage import in_batches, seed_from


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def copied_share(prompt: str, reply: str) -> float:
    """The share of the reply's words that are also in the prompt."""
    said, words = set(_words(prompt)), _words(reply)
    return sum(word in said for word in words) / max(len(words), 1)


class Case(NamedTuple):
    """A held-out case. Those of one `family` are alike, so they are not independent."""

    family: str
    name: str


def by_prompt(row: Row) -> Hashable:
    """Two replies to one prompt are one case."""
    return prompt_key(row["prompt"])


def interval(
    values: Tensor, cases: Sequence[Hashable], *, share: bool = False
) -> tuple[float, float, float]:
    """The mean of the values that are numbers, and its interval over cases or their families."""
    scored = ~torch.as_tensor(values).isnan()
    groups = [c.family if isinstance(c, Case) else c for c in compress(cases, scored)]
    estimate = share_interval if share and scored.any() else mean_interval
    return estimate(torch.as_tensor(values)[scored], groups)


def is_share(*measures: Tensor) -> bool:
    """Whether no value lies outside 0 to 1, and one of those ends occurs."""
    values = torch.cat([each.flatten().double().cpu() for each in measures])
    return bool(((values == 0) | (values == 1)).any() and not ((values < 0) | (values > 1)).any())


def gain(before: Tensor, after: Tensor, cases: Sequence[Hashable]) -> tuple[float, float, float]:
    """The paired gain, and its interval. Even a share that moved alike in every case has one."""
    mean, low, high = interval(after - before, cases)
    if not is_share(before, after):
        return mean, low, high
    if high - low < 1e-9:  # the share of cases that move otherwise may still be this large
        unseen = interval(0 * (after - before), cases, share=True)[2]
        low, high = mean - unseen, mean + unseen
    return mean, max(low, -1.0), min(high, 1.0)


def headline(
    name: str, before: Tensor, after: Tensor, groups: Sequence[Hashable]
) -> dict[str, Any]:
    """The paired gain, with its interval taken over `groups`: the held-out cases."""
    before, after = before.cpu().double(), after.cpu().double()
    scored = ~(after - before).isnan()
    if scored.sum() < len(scored) / 2:
        raise InputError(
            f"Only {int(scored.sum())} of {len(scored)} held-out samples got a score for {name}, "
            "too few for a verdict. The training is saved: mend the judge, and resume."
        )
    before, after, groups = before[scored], after[scored], [*compress(groups, scored)]
    _, low, high = gain(before, after, groups)
    return {
        "name": name,
        "before": before.mean().item(),
        "after": after.mean().item(),
        "gain_ci95": [low, high],
        "n": len(before),
        "cases": len(set(groups)),
        **({"unscored": int((~scored).sum())} if not scored.all() else {}),
    }


@dataclass
class Verdict:
    """Replies, with a number for each under every measure."""

    samples: Samples
    scores: dict[str, Tensor]
    case_of: Callable[[Row], Hashable] = by_prompt

    def __getitem__(self, index: Tensor) -> "Verdict":
        scores = {name: each[index] for name, each in self.scores.items()}
        return replace(self, samples=self.samples[index], scores=scores)

    @property
    def cases(self) -> list[Hashable]:
        return [self.case_of(row) for row in self.samples.rows]

    def commonest(self) -> dict[str, tuple[str, float]]:
        """The three words with which most replies begin, and end; and the share that do."""
        found = {}
        for name, part in {"same_opening": slice(3), "same_ending": slice(-3, None)}.items():
            counts = Counter(" ".join(_words(reply)[part]) for reply in self.samples.replies)
            [(words, count)] = counts.most_common(1)
            found[name] = words, count / len(self.samples)
        return found

    def summary(self) -> dict[str, float]:
        """Each measure's mean, and signs of collapse, in which case and marks do not count."""
        distinct = {tuple(_words(reply)) for reply in self.samples.replies}
        means = {
            name: scores.cpu().double().nanmean().item() for name, scores in self.scores.items()
        }
        same = {name: share for name, (_, share) in self.commonest().items()}
        return means | same | {"distinct": len(distinct) / len(self.samples)}

    def progress(self) -> dict[str, Any]:
        """What a stage's periodic evaluation records: the first four samples, and the best."""
        scores = self.scores["reward"]
        names = ("min", "q1", "median", "q3", "max")
        quantiles = zip(names, scores.nanquantile(torch.linspace(0, 1, 5)).tolist(), strict=True)
        prompts, replies = self.samples.prompts, self.samples.replies
        shown = [
            {"prompt": prompts[i], "reply": replies[i], "reward": scores[i].item()}
            for i in (*range(min(4, len(scores))), int(scores.nan_to_num(-torch.inf).argmax()))
        ]
        given = scores[~scores.isnan()]
        spread = given.std().item() if len(given) > 1 else 0.0
        return self.summary() | {
            "reward_std": spread,
            **{f"reward_{k}": v for k, v in quantiles},
            "samples": shown,
        }


@dataclass
class Examiner:
    """Samples and scores replies. Every policy gets the same random numbers, so gains are paired.

    `measures` maps names to rewards, and `main` names the one that gives the headline. The one
    called `reward` is what training maximised, and so never shows a gain. With `draws`, replies
    are kept in that folder. `columns` of the rows go into `heldout.jsonl`.
    """

    start: LanguageModel
    sampling: Sampling
    measures: Mapping[str, Reward]
    _: KW_ONLY
    main: str = "reward"
    samples: int = 1
    seed: int = 0
    draws: Path | None = None
    case_of: Callable[[Row], Hashable] = by_prompt
    columns: Sequence[str] = ()
    start_is: str = ""  # for the headline, where the start is not the model that the user named

    def __post_init__(self) -> None:
        self._memory = PromptMemory()  # one policy after another is asked the same prompts

    def __call__(
        self, policy: LanguageModel, rows: Sequence[Row], guide: Guide | None = None
    ) -> Verdict:
        """A judge that compares gives each reply's chance against the start's, and that 0.5."""
        verdict = self.score(*self.draw(policy, rows, self.samples, guide))
        judges = {k: m for k, m in self.measures.items() if isinstance(m, Judge) and m.compares}
        if judges and (guide or policy is not self.start):
            ours, theirs = verdict.samples, self.draw(self.start, rows, self.samples)[0]
            for name, judge in judges.items():
                verdict.scores[name] = judge.prefers(ours.prompts, ours.replies, theirs.replies)
        return verdict

    def draw(
        self,
        policy: LanguageModel,
        rows: Sequence[Row],
        n: int,
        guide: Guide | None = None,
        purpose: str = "examining",
    ) -> tuple[Samples, Tensor]:
        """`n` replies to each row, and each one's log π - log π_start, whose mean is the KL."""
        sampling, size = self.sampling, max(1, self.sampling.batch_size // n)
        memory = self._memory if purpose == "examining" else None

        def anew(part: list[Row], seed: int) -> Drawn:
            samples = policy.sample(part, sampling, n, seed=seed, guide=guide, _memory=memory)
            kl = [0.0] * len(samples)
            if sampling.temperature:
                kl = log_ratios(samples, policy, self.start, sampling).tolist()
            return list(zip(samples.without_trunk(), kl, strict=True))

        def work(at: Sequence[int]) -> Drawn:
            part, seed = [rows[i] for i in at], seed_from(self.seed, purpose, at[0])
            if guide or not (memory and self.draws):
                return anew(part, seed)
            kept = KeptDraw.of(self.draws, [policy, self.start], part, sampling, n, seed)
            if not (drawn := kept.read([row for row in part for _ in range(n)])):
                kept.write(drawn := anew(part, seed))
            return drawn

        return_free_memory()
        drawn = in_batches(work, range(len(rows)), size, purpose)
        return_free_memory()
        samples = Samples([sample for sample, _ in drawn], policy.device)
        return samples, torch.tensor([kl for _, kl in drawn])

    def score(self, samples: Samples, kl: Tensor) -> Verdict:
        even = torch.full((len(samples),), 0.5)
        scores = {k: even if m.compares else m.of(samples).cpu() for k, m in self.measures.items()}
        copied = torch.tensor([copied_share(s.row["prompt"], s.reply) for s in samples])
        lengths = samples.mask.sum(dim=1).float().cpu()
        cut = (~samples.finished).float().cpu()
        if self.sampling.temperature:  # greedy replies are no sample, so they estimate no KL
            scores["kl"] = kl
            scores["entropy"] = -samples.pad([s.logprobs or [] for s in samples]).sum(dim=1).cpu()
        scores |= {"copied": copied, "tokens": lengths, "cut_off": cut}
        return Verdict(samples, scores, self.case_of)

    def conclude(self, run: Run, before: Verdict, after: Verdict, name: str = "") -> dict[str, Any]:
        """Write `heldout.jsonl`, and return the headline."""
        replies = before.samples.replies, after.samples.replies
        write_heldout(run, before.samples.rows, *replies, self.columns)
        check_cut_off(max(v.summary()["cut_off"] for v in (before, after)), "held-out")
        if "reward" in self.measures and not self.measures["reward"].compares:
            both = torch.cat([before.scores["reward"], after.scores["reward"]])
            if len(both[~both.isnan()].unique()) < 2:
                warn_of_constant("on the held-out prompts")
        judged = self.main != "reward" and self.main in before.scores
        key = self.main if judged else "kl" if "kl" in before.scores else "tokens"
        if not judged:
            name = {"kl": "KL from the start", "tokens": "tokens per reply"}[key]
            name += " (no judge, so no gain is claimed)"
        elif judge := self.measures.get(key):
            name = (name or judge.name) + ": win rate against the start" * judge.compares
        name += f"; before is {self.start_is}" * bool(self.start_is)
        result = headline(name, before.scores[key], after.scores[key], before.cases)
        return result | {"independent": judged}


def write_heldout(
    run: Run,
    rows: Sequence[Row],
    before: Sequence[str],
    after: Sequence[str],
    columns: Sequence[str] = (),
) -> None:
    lines = [
        {"prompt": row["prompt"], "before": a, "after": b}
        | {k: row[k] for k in columns if k in row}
        for row, a, b in zip(rows, before, after, strict=True)
    ]
    run.write(lambda: write_jsonl(run.folder / "heldout.jsonl", lines))


def changes(before: Verdict, after: Verdict) -> dict[str, tuple[float, float, float]]:
    """Each measure's paired change, and the ends of its interval."""
    return {k: gain(old, after.scores[k], before.cases) for k, old in before.scores.items()}


@torch.no_grad()
def log_ratios(
    samples: Samples, policy: LanguageModel, start: LanguageModel, sampling: Sampling
) -> Tensor:
    """log π(reply) - log π_start(reply) for each sample. Greedy ones use temperature 1."""
    ours, temperature = samples.pad([s.logprobs for s in samples]), sampling.temperature or 1.0
    if samples[0].unguided_logprobs is not None:
        theirs = samples.pad([s.unguided_logprobs for s in samples])
    elif policy is start:
        theirs = ours
    else:
        cut = sampling.top_k or sampling.top_p < 1 or not sampling.temperature
        if cut or policy.rounds_by_batch:  # then what was recorded in the draw will not do
            ours = policy.logprobs(samples, temperature)
        theirs = start.logprobs(samples, temperature)
    return sequence_logprobs(ours - theirs, samples.mask).cpu()
