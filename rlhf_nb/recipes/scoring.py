"""The rewards that the settings name, and the support desk's own."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.loading import Loading
from rlhf_nb.recipes.building import loading
from rlhf_nb.records import Row
from rlhf_nb.rewards import (
    Embedder,
    Reward,
    Rubric,
    RubricReward,
    classifier_reward,
    load_function,
    relevance,
)
from rlhf_nb.runs import processes
from rlhf_nb.runs.run import Run
from rlhf_nb.runs.storage.folder import finished
from rlhf_nb.tasks.pairs import reward_model_from_base


def named_reward(run: Run, spec: str) -> Reward:
    """`file.py:function`, or a rubric file answered by `evaluator`, by default lesson 01's."""
    return _named_loader(run, spec)()


def _named_loader(run: Run, spec: str) -> Callable[[], Reward]:
    """Every process calls this, since it may run lesson 01. Any of them may then load."""
    if re.search(r"\.py:\w+$", spec):
        return lambda: load_function(spec)
    rubric, s = Rubric.read(spec), run.settings
    source, quantise = getattr(s, "evaluator", None), "none"
    if not source:
        lesson = run.needs("evaluator")
        source, quantise = str(lesson / "adapter"), finished(lesson)["settings"]["quantise"]
    trust = getattr(s, "trust_remote_code", False)
    precision = "float32" if s.precision == "auto" else s.precision  # as for a reward model
    options = Loading(precision, quantise, "evaluator", max_length=2048, trust_remote_code=trust)
    return lambda: RubricReward(LanguageModel.load(source, options), rubric)


def _classifier_loader(run: Run, rows: Sequence[Row]) -> Callable[[], Reward]:
    s = run.settings
    options = loading(
        s,
        precision=s.reward_precision or s.precision,
        quantise="none",
        template="auto",
        max_length=max(s.max_length, 512),
        attention=None,
        activation_checkpointing=False,
    )
    if s.reward_model:
        source = s.reward_model
    elif getattr(s, "reward_base", None):
        source = str(reward_model_from_base(run, rows))
    else:
        source = reward_model_of(run)
    return lambda: classifier_reward(Classifier.load(source, options, s.reward_template))


def training_reward(run: Run, rows: Sequence[Row]) -> Reward:
    """`reward`, else `reward_model`, else one trained from `reward_base`, else lesson 02's."""
    s = run.settings
    if s.judge:
        _named_loader(run, s.judge)  # a faulty rubric fails before any training
    load = _named_loader(run, s.reward) if s.reward else _classifier_loader(run, rows)
    on_main = getattr(s, "score_on_main", False) and processes.count() > 1
    reward = _on_main(load) if on_main else load()
    if s.reward:
        reward([rows[0]["prompt"]], ["A trial reply."], rows[:1])  # as does a faulty function
    return reward


def reward_model_of(run: Run) -> str:
    """Lesson 02's reward model: the one it trained, or the one it was given."""
    lesson = run.needs("relabel")
    return str(finished(lesson)["settings"]["reward_model"] or lesson / "reward_model")


def _on_main(load: Callable[[], Reward]) -> Reward:
    """A reward that only the first process holds. Every process must call it equally often."""
    held: list[Reward] = []
    processes.on_main(lambda: held.append(load()))

    def score(prompts: list[str], replies: list[str], /, **columns: list[Any]) -> Any:
        rows = [{key: values[i] for key, values in columns.items()} for i in range(len(replies))]
        batches = processes.gather((prompts, replies, rows))
        return processes.on_main(lambda: [held[0](*batch) for batch in batches])[processes.rank()]

    return Reward(score, processes.on_main(lambda: held[0].name))


def standardised(reward: Reward, rows: Sequence[Row]) -> Reward:
    """The reward as a z-score: 0 is the mean of these written replies, and 1 their deviation."""
    scores = reward([row["prompt"] for row in rows], [row["reply"] for row in rows], rows)
    mean, spread = scores.mean(), scores.std().clamp(min=1e-6)
    return reward.then(lambda raw: (raw - mean) / spread)


def desk_reward(learnt: Reward, s: Any) -> tuple[Reward, Reward]:
    """Warmth and relevance, to be added. Each is capped, so more of one cannot replace the other.

    `learnt` is the reward model's z-score. Past the cap on similarity, only echoing would pay.
    """
    warmth = learnt.then(lambda z: z.clamp(-2, 1.5))
    similarity = relevance(Embedder(s.embedder)).then(lambda cosine: cosine.clamp(max=0.45))
    return warmth, s.relevance_weight * similarity
