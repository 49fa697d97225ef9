"""Lesson 06's contestants, reopened from the runs of lessons 03 and 04."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf_nb.errors import InputError
from rlhf_nb.lessons.common import loading
from rlhf_nb.lessons.data import Splits
from rlhf_nb.lessons.policies import sampling_for, trainable, written_replies
from rlhf_nb.lessons.scoring import desk_reward, reward_model_of, standardised
from rlhf_nb.lessons.steering import mixed
from rlhf_nb.lessons.verdict import Examiner, Verdict
from rlhf_nb.maths import mean_interval
from rlhf_nb.models.actor_critic import ActorCritic
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.value import Guide, ValueModel
from rlhf_nb.rewards import classifier_reward
from rlhf_nb.rewards.gold import gold_judge
from rlhf_nb.runs.checkpoints import checkpoints, load_weights, read_json
from rlhf_nb.runs.folder import finished
from rlhf_nb.runs.run import Run
from rlhf_nb.runs.schema import PPO, VAS

_MUST_AGREE = ("reward_model", "reward_template", "embedder", "relevance_weight")


@dataclass
class Contest:
    """One starting policy and one reward, with what PPO and VAS made of them."""

    ppo_folder: Path
    vas_folder: Path
    ppo_settings: PPO
    vas_settings: VAS
    examiner: Examiner

    @classmethod
    def open(cls, run: Run, splits: Splits) -> "Contest":
        folders = run.needs("ppo"), run.needs("vas")
        ppo, vas = (
            kind(**finished(f)["settings"]) for kind, f in zip((PPO, VAS), folders, strict=True)
        )
        recipes = [read_json(folder / "warm_start" / "recipe.json") for folder in folders]
        unfair = [
            f"their {name} differs"
            for name in _MUST_AGREE
            if getattr(ppo, name) != getattr(vas, name)
        ]
        if recipes[0] != recipes[1] or ppo.model != vas.model:
            unfair.append("they start from different policies")
        if ppo.data or vas.data or ppo.reward or vas.reward:
            unfair.append("one has its own data or reward")
        if unfair:
            raise InputError(
                f"The ppo and vas runs here cannot be compared: {', and '.join(unfair)}. Run both "
                "on the support desk with the same model and seed, or use a new output_dir."
            )
        options = loading(ppo, precision=run.settings.precision)
        start = LanguageModel.load(folders[0] / "warm_start" if recipes[0] else ppo.model, options)
        source = ppo.reward_model or reward_model_of(run)
        learnt = classifier_reward(Classifier.load(source, options, ppo.reward_template))
        learnt = standardised(learnt, written_replies(splits.train, both_sides=True))
        warmth, relevance = desk_reward(learnt, ppo)
        gold = gold_judge(ppo.gold)
        measures = {"reward": warmth + relevance, "reward_model": learnt}
        measures |= {"warmth": gold.warmth, "relevance": gold.relevance}
        s = run.settings
        sampling = sampling_for(ppo, start)
        examiner = Examiner(start, sampling, measures, samples=s.eval_samples, seed=s.seed)
        return cls(*folders, ppo, vas, examiner)  # type: ignore[arg-type]

    def ppo_policies(self, stage: str = "ppo") -> Iterator[LanguageModel]:
        """The policy at each checkpoint in turn. Each replaces the one before."""
        start = self.examiner.start
        agent = ActorCritic(trainable(start, self.ppo_settings), start)
        for path in checkpoints(self.ppo_folder / "checkpoints" / stage).values():
            load_weights(agent, path)
            yield agent.policy

    def guides(self) -> list[Guide]:
        """Both value models at each strength of lesson 04's sweep."""
        s = self.vas_settings
        options = loading(s, template="auto")
        models = [
            ValueModel.load(self.vas_folder / name, options)
            for name in ("value_model", "relevance_model")
        ]
        return [Guide(models, mixed(s, strength), s.candidates) for strength in sorted(s.strengths)]

    def training_costs(self) -> dict[str, dict[str, Any]]:
        """Seconds as recorded by each lesson, and replies that the reward had to score."""
        ppo, vas = finished(self.ppo_folder), finished(self.vas_folder)
        s = self.ppo_settings
        rollouts = len(ppo["history"]) * s.batch_size * s.samples_per_prompt * ppo["processes"]
        return {
            "best_of_n": {"training_seconds": 0, "replies_scored": 0},
            "ppo": {"training_seconds": round(ppo["training_seconds"]), "replies_scored": rollouts},
            "vas": {
                "training_seconds": round(vas["training_seconds"]),
                "replies_scored": vas["replies"],
            },
        }


def with_gold(verdict: Verdict) -> Verdict:
    """Add `gold`, √(warmth × relevance) for each reply, which is high only if both are."""
    product = verdict.scores["warmth"] * verdict.scores["relevance"].clamp(min=0)
    return Verdict(verdict.samples, verdict.scores | {"gold": product.sqrt()})


def gain(before: Verdict, after: Verdict, key: str = "gold") -> tuple[float, float, float]:
    """The paired gain, and the ends of its interval."""
    return mean_interval(after.scores[key] - before.scores[key], before.samples.prompts)


def frontier_rows(start: Verdict, paths: Mapping[str, Sequence[Verdict]]) -> list[dict[str, Any]]:
    return [
        {"method": method, **point.summary(), "gold_gain_ci95": list(gain(start, point)[1:])}
        | {"kl_is_upper_bound": method == "best_of_n"}
        for method, path in paths.items()
        for point in path
    ]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
