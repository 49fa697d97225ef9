"""Lesson 06's contestants, reopened from the runs of lessons 03 and 04."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from rlhf_nb.errors import InputError
from rlhf_nb.files import read_json
from rlhf_nb.models import ActorCritic, Classifier, Guide, LanguageModel, ValueModel
from rlhf_nb.recipes.building import loading, sampling_for, trainable
from rlhf_nb.recipes.draws import draws_folder
from rlhf_nb.recipes.scoring import reward_model_of
from rlhf_nb.recipes.value_models import mixed
from rlhf_nb.recipes.verdict import Examiner, Verdict, interval
from rlhf_nb.rewards import classifier_reward
from rlhf_nb.rewards.base import remembering
from rlhf_nb.runs.launch.plan import check_comparable
from rlhf_nb.runs.lessons.common import Policy
from rlhf_nb.runs.lessons.schema import PPO, VAS, Compare
from rlhf_nb.runs.run import Run
from rlhf_nb.runs.storage.checkpoints import checkpoints, load_weights
from rlhf_nb.runs.storage.folder import finished
from rlhf_nb.runs.training.stage import Stage
from rlhf_nb.tasks import task_for
from rlhf_nb.tasks.splits import Splits
from rlhf_nb.tasks.task import Task, total

_MUST_AGREE = (
    *("reward_model", "reward_template", "reward_label"),
    *("embedder", "relevance_weight", "fit_weight"),
)


@dataclass
class Contest:
    """One starting policy and one reward, with what PPO and VAS made of them."""

    ppo_folder: Path
    vas_folder: Path
    ppo_settings: PPO
    vas_settings: VAS
    examiner: Examiner
    task: Task[Policy] = None  # type: ignore[assignment]

    @classmethod
    def open(cls, run: Run[Compare], splits: Splits | None = None) -> "Contest":
        """`splits`, if given, takes the place of the desk's."""
        folders = run.needs("ppo"), run.needs("vas")
        check_comparable(run.settings, {})
        ppo, vas = PPO(**finished(folders[0])["settings"]), VAS(**finished(folders[1])["settings"])
        recipes = [read_json(folder / "warm_start" / "recipe.json") for folder in folders]
        ours, theirs = dict(ppo), dict(vas)
        unfair = [f"their {name} differs" for name in _MUST_AGREE if ours[name] != theirs[name]]
        if recipes[0] != recipes[1]:
            unfair.append("they start from different policies")
        if unfair:
            raise InputError(
                f"The ppo and vas runs here cannot be compared: {', and '.join(unfair)}. Run both "
                "on the support desk with the same model and seed, or use a new output_dir."
            )
        options = loading(ppo, precision=run.settings.precision)
        start = LanguageModel.load(folders[0] / "warm_start" if recipes[0] else ppo.model, options)
        given = ppo.reward_model, None, None
        source, template, label = given if ppo.reward_model else reward_model_of(run)
        feeding = ppo.reward_template or template, ppo.reward_label or label
        learnt = remembering(classifier_reward(Classifier.load(str(source), options, *feeding)))
        s = run.settings
        own = {
            "eval_data": None,
            "eval_split": None,
            "eval_size": s.eval_size,
            "rehearse": s.rehearse,
        }
        task = task_for(ppo.model_copy(update=own))
        task.splits = splits or task.splits
        learnt = task.calibrated(learnt)
        measures = {
            "reward": total(task.reward_parts(learnt)),
            "reward_model": learnt,
        } | task.judges
        # With PPO's sampling and seed, these are the very draws of lessons 03 and 04.
        sampling = sampling_for(ppo, start)
        examiner = Examiner(
            start, sampling, measures, samples=s.eval_samples, seed=ppo.seed, _draws=draws_folder(s)
        )
        return cls(*folders, ppo, vas, examiner, task)

    def trainable(self, s: Compare) -> LanguageModel:
        """A fresh copy of the starting policy, for a method that trains in this lesson."""
        start = self.examiner.start
        if s.lora_rank:
            return start.with_lora(s.lora_rank, alpha=32, seed=s.seed)
        return trainable(start, self.ppo_settings)

    def ppo_policies(self, stage: str = "ppo") -> Iterator[LanguageModel]:
        """The policy at each checkpoint in turn. Each replaces the one before."""
        start = self.examiner.start
        agent = ActorCritic(trainable(start, self.ppo_settings), start)
        for path in checkpoints(self.ppo_folder / "checkpoints" / stage).values():
            load_weights(agent, path)
            yield agent.policy

    def guides(self) -> list[Guide]:
        """Both value models at each strength of lesson 04's sweep."""
        s, names = self.vas_settings, ("value_model", "relevance_model")
        models = [ValueModel.load(self.vas_folder / n, loading(s, template="auto")) for n in names]
        theirs = self.examiner.start.transformer.get_input_embeddings().weight
        for own in (model.transformer.get_input_embeddings().weight for model in models):
            if (own.device, own.dtype) == (theirs.device, theirs.dtype) and own.equal(theirs):
                own.data = theirs.data  # most of a value model's size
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
    """Add `gold`: whether a reply is good or, with no fact to check, √(warmth × relevance)."""
    if "good" in verdict.scores:
        return Verdict(verdict.samples, verdict.scores | {"gold": verdict.scores["good"]})
    product = verdict.scores["warmth"] * verdict.scores["relevance"].clamp(min=0)
    return Verdict(verdict.samples, verdict.scores | {"gold": product.sqrt()})


def gain(before: Verdict, after: Verdict, key: str = "gold") -> tuple[float, float, float]:
    """The paired gain, and the ends of its interval."""
    return interval(after.scores[key] - before.scores[key], before.cases)


def gold_at(kl: float, path: Sequence[Verdict]) -> Tensor:
    """Each case's gold where the path first reaches this KL, between the points on either side."""
    for near, far in pairwise(path):
        low, high = near.summary()["kl"], far.summary()["kl"]
        if low < kl <= high:
            return near.scores["gold"].lerp(far.scores["gold"], (kl - low) / (high - low))
    return path[0 if kl <= 0 else -1].scores["gold"]


def frontier_rows(start: Verdict, paths: Mapping[str, Sequence[Verdict]]) -> list[dict[str, Any]]:
    return [
        {"method": method, **point.summary(), "gold_gain_ci95": list(gain(start, point)[1:])}
        | {"kl_is_upper_bound": method == "best_of_n"}
        for method, path in paths.items()
        for point in path
    ]


def at_checkpoints(policy: LanguageModel, stage: Stage) -> Iterator[LanguageModel]:
    """The policy at each of the stage's checkpoints in turn. Each replaces the one before."""
    for path in checkpoints(stage.folder).values():
        load_weights(policy, path)
        yield policy


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
