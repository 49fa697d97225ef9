"""A new reward model, and its training where a lesson does not show it."""

from collections.abc import Sequence
from pathlib import Path

from rlhf_nb.errors import InputError
from rlhf_nb.maths import bradley_terry_loss
from rlhf_nb.methods import Formula, Optimiser
from rlhf_nb.methods.reward_model import encode_pairs, reward_modelling
from rlhf_nb.models import Classifier
from rlhf_nb.recipes.building import loading, lora_options, steps_for
from rlhf_nb.records import Row
from rlhf_nb.runs import processes
from rlhf_nb.runs.lessons.schema import PPO, Relabel
from rlhf_nb.runs.run import Run
from rlhf_nb.runs.training.stage import Stage


def new_reward_model(s: Relabel | PPO, name: str | None = None) -> Classifier:
    """On the support desk the model reads the reply alone, since tone needs no more.

    A fixed cue follows it. The score is read there, and not at whatever word ends the reply.
    """
    usual = "{prompt} {reply}" if s.data else "{reply}\nThe tone of this reply is"
    template = s.reward_template or usual
    return Classifier.untrained(
        name or s.model, loading(s, template="auto"), template, **lora_options(s)
    )


def without_ties(model: Classifier, rows: Sequence[Row]) -> list[Row]:
    """`encode_pairs`, saying how many it left out."""
    pairs = encode_pairs(model, rows)
    if ties := len(rows) - len(pairs):
        print(f"{ties} of {len(rows)} pairs are ties within max_length, and are left out.")
    return pairs


def fit(
    run: Run[Relabel],
    model: Classifier,
    rows: Sequence[Row],
    name: str = "reward_model",
    loss: Formula = bradley_terry_loss,
) -> Stage:
    """Train with the lesson's settings."""
    s, pairs = run.settings, without_ties(model, rows)
    stage = run.stage(name, Optimiser.from_settings(model, s), steps_for(s, len(pairs)))
    batches = stage.batches(pairs, s.batch_size)
    return stage.track(reward_modelling(model, batches, stage.optimiser, loss=loss))


def reward_model_from_base(run: Run[PPO], rows: Sequence[Row]) -> Path:
    """Train `reward_base` for one pass over the pairs in PPO's own data."""
    if not all("rejected" in row for row in rows):
        raise InputError(
            "reward_base needs preference pairs in data. Otherwise set reward or reward_model."
        )
    s = run.settings
    lora = {"lora_rank": 16, "lora_alpha": 16, "lora_targets": ["all-linear"]}  # not the policy's
    model = new_reward_model(s.model_copy(update=lora), s.reward_base)
    pairs = without_ties(model, rows)
    optimiser = Optimiser(model, 1e-4, max_grad_norm=1.0, micro_batch_size=s.micro_batch_size)
    stage = run.stage("reward_model", optimiser, max(1, len(pairs) // (16 * processes.count())))
    stage.track(reward_modelling(model, stage.batches(pairs, 16), optimiser))
    return run.save(model, "reward_model")
