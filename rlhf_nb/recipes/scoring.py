"""The rewards that the settings name."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

from rlhf_nb.errors import InputError
from rlhf_nb.models import Classifier, LanguageModel, Loading
from rlhf_nb.models.feeding import JOINED
from rlhf_nb.models.loading import load_tokenizer
from rlhf_nb.recipes.building import loading
from rlhf_nb.recipes.reward_training import reward_model_from_base
from rlhf_nb.records import Row
from rlhf_nb.rewards import Judge, Reward, Rubric, RubricReward, classifier_reward, load_function
from rlhf_nb.rewards.base import over_rows
from rlhf_nb.runs import processes
from rlhf_nb.runs.lessons.common import Generating, Policy, Settings, Training
from rlhf_nb.runs.lessons.schema import OAIF, PPO
from rlhf_nb.runs.paths import without_function
from rlhf_nb.runs.run import Run
from rlhf_nb.runs.storage.folder import finished
from rlhf_nb.tasks.reverse_prompting import ReversePrompting
from rlhf_nb.tasks.task import Task


def is_function(spec: str) -> bool:
    return without_function(spec) != spec


def is_judge(spec: str) -> bool:
    return spec.lower().endswith(".toml")


def one_by_one(reward: Reward) -> Reward:
    """The reward, unless it cannot score a reply that stands alone."""
    if reward.compares:
        raise InputError(
            f"The {reward.name} compares replies, and here each needs a score of its own. "
            'Set mode = "score" in its file.'
        )
    return reward


def named_loader(run: Run[Generating], spec: str) -> Callable[[], Reward]:
    """A function, a chat model's judge, or a rubric answered by `evaluator` or else lesson 01's.

    Every process calls this, since it may run lesson 01. Any of them may then load.
    """
    if is_function(spec):
        tokenizer = cache(lambda: load_tokenizer(run.settings.model, loading(run.settings)))

        def tokenise(reply: str) -> list[int]:
            return [*tokenizer().encode(reply, add_special_tokens=False), tokenizer().eos_token_id]

        return lambda: load_function(spec, tokenise)
    if is_judge(spec):
        return lambda: Judge.read(spec)
    rubric, s = Rubric.read(spec), run.settings
    source, quantise = s.evaluator, "none"
    if not source:
        lesson = run.needs("evaluator")
        source, quantise = str(lesson / "adapter"), finished(lesson)["settings"]["quantise"]
    options = evaluator_loading(s, quantise)
    return lambda: RubricReward(LanguageModel.load(source, options), rubric)


def evaluator_loading(s: Training, quantise: str) -> Loading:
    precision = "float32" if s.precision == "auto" else s.precision  # as for a reward model
    return Loading(precision, quantise, "evaluator", 2048, trust_remote_code=s.trust_remote_code)


def _classifier_loader(run: Run[Generating], rows: Sequence[Row]) -> Callable[[], Reward]:
    s = run.settings
    options = loading(
        s,
        precision=s.reward_precision or s.precision,
        quantise="none",
        template="auto",
        max_length=max(s.max_length, 512),
        attention=None,
        activation_checkpointing=False,
        template_options=None,
    )
    template = label = None
    if s.reward_model:
        source = s.reward_model
    elif isinstance(s, PPO) and s.reward_base:
        source = str(reward_model_from_base(cast(Run[PPO], run), rows))
    else:
        source, template, label = reward_model_of(run)
    joined = "{prompt}{reply}" if s.template == "plain" else JOINED  # a continuation has its space
    feeding = s.reward_template or template, s.reward_label or label
    return lambda: classifier_reward(Classifier.load(source, options, *feeding, joined=joined))


def training_reward(run: Run[Generating], rows: Sequence[Row]) -> Reward:
    """`reward`, else `reward_model`, else one trained from `reward_base`, else lesson 02's."""
    s = run.settings
    if s.judge:
        named_loader(run, s.judge)  # a faulty rubric fails before any training
    load = named_loader(run, s.reward) if s.reward else _classifier_loader(run, rows)
    on_main = isinstance(s, PPO) and s.score_on_main and processes.count() > 1
    reward = _on_main(lambda: one_by_one(load())) if on_main else one_by_one(load())
    return tried(reward, rows) if s.reward else reward  # as does a faulty function


def tried(reward: Reward, rows: Sequence[Row]) -> Reward:
    reward([rows[0]["prompt"]] * 2, ["A trial reply.", "Another."], [rows[0]] * 2)
    return reward


def learnt_reward(run: Run[Policy], task: Task[Policy]) -> Reward:
    """The reward that the settings name. In the story: lesson 02's model, as a z-score."""
    return task.calibrated(training_reward(run, task.splits.train))


def annotator_for(run: Run[OAIF], rows: Sequence[Row]) -> Reward:
    """`reward`, else `reward_model`, else the similarity to the true instruction."""
    s = run.settings
    if s.reward:
        return tried(named_loader(run, s.reward)(), rows)
    return (
        _classifier_loader(run, rows)() if s.reward_model else ReversePrompting(s).annotator(rows)
    )


def reward_model_of(run: Run[Settings]) -> tuple[str, str | None, str | None]:
    """Lesson 02's reward model, trained or given, with its template and its label."""
    lesson = run.needs("relabel")
    used = finished(lesson)["settings"]
    source = str(used["reward_model"] or lesson / "reward_model")
    return source, used.get("reward_template"), used.get("reward_label")


def _on_main(load: Callable[[], Reward]) -> Reward:
    """A reward that only the first process holds. Every process must call it equally often."""
    held: list[Reward] = []
    processes.on_main(lambda: held.append(load()))

    def score(*mine: Any) -> Any:
        batches = processes.gather(mine)
        return processes.on_main(lambda: [held[0](*batch) for batch in batches])[processes.rank()]

    return over_rows(score, processes.on_main(lambda: held[0].name))
