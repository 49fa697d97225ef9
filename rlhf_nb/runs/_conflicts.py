"""Settings that are each in range, but cannot go together."""

from rlhf_nb.errors import InputError
from rlhf_nb.runs.lessons import schema


class Incomparable(InputError):
    """Lesson 06 has nothing fair to compare. A run of the whole course skips it."""


def check_together(s: schema.Settings) -> None:
    def refuse(condition: object, message: str) -> None:
        if condition:
            raise InputError(message)

    if isinstance(s, schema.Training):
        trains = not (isinstance(s, schema.Relabel) and s.reward_model)
        refuse(
            s.quantise != "none" and not s.lora_rank and trains,
            "Quantised weights train only through LoRA: raise lora_rank, or set quantise to none.",
        )
        refuse(s.split and not s.data, "split chooses a part of data, which is not set.")
        refuse(
            s.eval_split and not (s.data or s.eval_data),
            "eval_split chooses a part of data or eval_data, and neither is set.",
        )
        refuse(
            isinstance(s, schema.OnTheDesk) and s.rehearse and (s.data or s.eval_data),
            "rehearse is for the support desk. With your own data, set eval_data instead.",
        )
    if isinstance(s, schema.Generating):
        refuse(
            s.max_new_tokens + 2 > s.max_length,
            f"max_new_tokens ({s.max_new_tokens}) leaves no room in max_length ({s.max_length}).",
        )
    if isinstance(s, schema.Policy):
        refuse(s.reward and s.reward_model, "Give reward or reward_model, not both.")
        refuse(
            s.data and not (s.reward or s.reward_model or getattr(s, "reward_base", None)),
            "With your own data, set reward or reward_model: lesson 02's model knows only the "
            "support desk.",
        )
    if isinstance(s, schema.PPO):
        refuse(
            s.top_k or s.top_p < 1,
            "PPO must score the distribution that it samples: leave top_k at 0 and top_p at 1.",
        )
        refuse(
            s.kl_target and not s.beta,
            "kl_target cannot act while beta is 0. Set kl_target to null.",
        )
    if isinstance(s, schema.VAS):
        size = s.minibatch_size or s.batch_size
        refuse(
            s.batch_size % size,
            f"batch_size ({s.batch_size}) must be a multiple of minibatch_size ({size}).",
        )
        updates = s.epochs * s.batch_size // size
        refuse(
            s.steps and s.steps % updates,
            f"steps must be a multiple of the {updates} updates that a batch gives.",
        )
    if isinstance(s, schema.Evaluator):
        refuse(s.passes != 1, "The evaluator's stream has no passes. Set examples or steps.")
    if isinstance(s, schema.Evaluator) and s.data_weights:
        refuse(
            len(s.data_weights) != (len(s.data) if s.data else 4),
            "data_weights needs one weight for each source in data (the course's own has four).",
        )
    if isinstance(s, schema.Relabel):
        refuse(
            s.reward_model and s.folds > 1,
            "folds trains models, so it cannot go with reward_model.",
        )
    if isinstance(s, schema.Compare) and s.profile == "full":
        raise Incomparable(
            "compare needs one starting policy and one reward, and the full profile's recipes each "
            "have their own. Use the laptop profile."
        )
