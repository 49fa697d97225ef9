"""Two runs or models on the same prompts, under one judge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlhf_nb import notices
from rlhf_nb.bases import adapter_base
from rlhf_nb.evaluation.audit import chances, estimate
from rlhf_nb.evaluation.pairs import wins
from rlhf_nb.evaluation.verdict import Examiner
from rlhf_nb.files import fingerprint
from rlhf_nb.models import Guide, LanguageModel, Loading, Sampling
from rlhf_nb.models.finished import FinishedRun, sampling_of
from rlhf_nb.records import Row
from rlhf_nb.rewards import Reward
from rlhf_nb.training.saved import is_run


@dataclass
class Side:
    name: str
    policy: LanguageModel
    start: LanguageModel
    sampling: Sampling
    guide: Guide | None = None
    is_run: bool = False

    @classmethod
    def open(cls, name: str) -> "Side":
        """A finished run's folder, or a model."""
        if is_run(Path(name)):
            start = (run := FinishedRun(name)).start()
            policy = [start, *run.policies().values()][-1]
            return cls(name, policy, start, run.sampling(start), run.guide(), True)
        model = LanguageModel.load(name, Loading(max_length=2048))
        base = adapter_base(Path(name)) if not Path(name, "recipe.json").is_file() else None
        options = Loading(template=model.codec.tokenizer.chat_template, max_length=2048)
        return cls(
            name, model, LanguageModel.load(base, options) if base else model, sampling_of(model)
        )

    @property
    def origin(self) -> str:
        source = Path(self.start.source)
        return fingerprint(source) if source.is_dir() else self.start.source.partition("@")[0]


def versus(
    a: Side, b: Side, rows: Sequence[Row], judge: Reward, *, seed: int = 0, **given: Any
) -> tuple[dict[str, Any], list[Row]]:
    """The result, and the replies. `given` overrules the first run's way of sampling."""
    sampling = (b if b.is_run and not a.is_run else a).sampling
    sampling = replace(sampling, **{k: v for k, v in given.items() if v is not None})
    prompts, drawn, sides = [row["prompt"] for row in rows], [], {}
    for key, side in (("a", a), ("b", b)):
        for each in (side.policy, side.start):  # both must read the same part of a long prompt
            each.codec.max_length = min(s.start.codec.max_length for s in (a, b))
        own = replace(sampling, stop=side.sampling.stop)
        verdict = Examiner(side.start, own, {}, seed=seed)(side.policy, rows, side.guide)
        kl = verdict.scores.get("kl") if a.origin == b.origin else None
        drawn.append(verdict.samples)
        sides[key] = {
            "name": side.name,
            "tokens": estimate(verdict.scores["tokens"], prompts),
            "characters": sum(map(len, verdict.samples.replies)) / len(rows),
            "cut_off": (cut := verdict.scores["cut_off"].mean().item()),
            "kl": None if kl is None else estimate(kl, prompts),
        }
        if cut > 0.25 and not side.start.codec.continues:
            notices.warn(
                f"{key} cut off",
                f"{cut:.0%} of {side.name}'s replies were cut off. Raise --max-new-tokens.",
            )
    replies, ended = [each.replies for each in drawn], [each.finished.tolist() for each in drawn]
    chance = chances(judge, rows, replies[0], replies[1], ended)
    outcomes, read = wins(chance - 0.5).where(~chance.isnan(), chance), ~chance.isnan()
    counts = {"a_wins": 1, "ties": 0.5, "b_wins": 0}
    result = {
        "judge": judge.name,
        "prompts": int(read.sum()),
        "unreadable": int((~read).sum()),
        "win_rate_of_a": estimate(outcomes, prompts, share=True),
        **{name: int((outcomes == outcome).sum()) for name, outcome in counts.items()},
        **sides,
        "sampling": {"seed": seed}
        | {k: getattr(sampling, k) for k in ("max_new_tokens", "temperature")},
    }
    columns = zip(prompts, *replies, outcomes.tolist(), strict=True)
    return result, [dict(zip(("prompt", "a", "b", "a_wins"), row, strict=True)) for row in columns]
