"""A new reward model, and its training where a lesson does not show it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlhf_nb.errors import InputError
from rlhf_nb.methods import Formula, Optimiser
from rlhf_nb.methods.reward_model import encode_pairs, reward_modelling
from rlhf_nb.models import Classifier
from rlhf_nb.models.features import Features
from rlhf_nb.models.finished import once
from rlhf_nb.models.linear import LinearReward
from rlhf_nb.recipes.building import loading, lora_options
from rlhf_nb.recipes.run import LessonRun
from rlhf_nb.records import Row
from rlhf_nb.training import processes


def new_reward_model(s: Any, name: str | None = None) -> Classifier:
    """On the support desk a fixed cue follows the reply, and the score is read at its end."""
    desk = "Customer: {prompt}\nAgent: {reply}\nThe tone of this reply is"
    usual = "{prompt} {reply}" if s.data else desk
    template = s.reward_template or usual
    return Classifier.untrained(
        name or s.model, loading(s, template="auto"), template, **lora_options(s)
    )


def new_linear_model(s: Any) -> LinearReward:
    """It shares its features with the others that are in use, so nothing is embedded twice."""
    return LinearReward(once(Features, s.model, s.max_length))


def fit_linear(model: LinearReward, rows: Sequence[Row], loss: Formula) -> list[Row]:
    """`model.fit` in the first process. The others take its weights."""
    tried, model.weight.data = processes.on_main(lambda: (model.fit(rows, loss), model.weight.data))
    return tried


def without_ties(model: Classifier, rows: Sequence[Row]) -> list[Row]:
    """`encode_pairs`, saying how many it left out."""
    pairs = encode_pairs(model, rows)
    if ties := len(rows) - len(pairs):
        print(f"{ties} of {len(rows)} pairs are ties within max_length, and are left out.")
    return pairs


def reward_model_from_base(run: LessonRun[Any], rows: Sequence[Row]) -> Path:
    """Train `reward_base` for one pass over the pairs in PPO's own data."""
    if not all("rejected" in row for row in rows):
        raise InputError(
            "reward_base needs preference pairs in data. Otherwise set reward or reward_model."
        )
    s = run.settings
    lora = {"lora_rank": 16, "lora_alpha": 16, "lora_targets": ["all-linear"]}  # not the policy's
    model = new_reward_model(s.model_copy(update=lora), s.reward_base)
    pairs = without_ties(model, rows)
    run.trains_on(row["prompt"] for row in rows)
    optimiser = Optimiser(model, 1e-4, max_grad_norm=1.0, micro_batch_size=s.micro_batch_size)
    stage = run.stage("reward_model", optimiser, max(1, len(pairs) // (16 * processes.count())))
    stage.track(reward_modelling(model, stage.batches(pairs, 16), optimiser))
    return run.save(model, "reward_model")
