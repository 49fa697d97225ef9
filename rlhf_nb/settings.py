"""The settings that lessons share, each with its type, range and meaning.

A stored run that lacks a setting takes the default written here, unless `training/upgrade.py`
gives it another.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from rlhf_nb.errors import InputError

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Label = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]

MODELS: tuple[str, ...] = ("model", "reward_model", "reward_base", "value_model", "evaluator")
MODELS += ("proxy_model", "judge_model")
_DATA = ("data", "eval_data", "more_data", "transfer_data")
INPUTS = (*MODELS, "embedder", *_DATA, "reward", "judge")  # maybe paths
# These change how long a run goes on or what is kept of it, but no step of the training.
LENGTHS = ("steps", "passes", "examples", "minutes")
KEEPING = (
    *("output_dir", "resume", "accept_changes", "device", "rehearse", "save_every"),
    *("push_to", "push_checkpoints", "tracker", "tracker_project", "plain_checkpoints"),
)
_SCHEDULE = ("final_learning_rate", "schedule_steps")
_DROPS = {  # a user's setting, and the profile's values that fit only the profile's own
    "data": (
        *("split", "eval_data", "eval_split", "data_weights", "columns"),
        *("steps", "unfinished_penalty", *_SCHEDULE),
    ),
    "eval_data": ("eval_split",),
    "passes": ("steps", *_SCHEDULE),
    "examples": ("steps", *_SCHEDULE),
    "reward": ("reward_model", "reward_base"),
    "reward_model": ("reward_base",),
}
GOLD_JUDGE = "sentence-transformers/all-MiniLM-L6-v2"  # under the adapter in data/desk/judge
Values = dict[str, Any]


def without(values: Mapping[str, Any], *names: str) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def refuse(condition: object, message: str) -> None:
    if condition:
        raise InputError(message)


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    idle: ClassVar[tuple[str, ...]] = ()  # inherited settings that this lesson does not take
    need: ClassVar[str | None] = None  # what `read_rows` must find in a user's `data`
    leave_the_story: ClassVar[tuple[str, ...]] = ("data", "reward")  # and hide its prose

    profile: Literal["laptop", "tiny", "full"] = "laptop"
    """The set of defaults."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes initial weights, data order and sampling."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` takes 16 bits only for large language models, and where the hardware has them."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes a CUDA or Apple GPU if there is one that works, and else the CPU."""
    output_dir: Path
    """Holds a folder per lesson. By default `runs/<profile>` at the course's root."""

    @classmethod
    def keeps_its_task(cls, given: Values) -> bool:
        """Whether the profile's `course` table applies. `given` is what the user has changed."""
        return not given.get("data")

    @classmethod
    def adjusted(cls, defaults: Values, given: Values) -> Values:
        """The profile's values, as they suit what the user has changed."""
        dropped = (n for key in given if given[key] or key == "data" for n in _DROPS.get(key, ()))
        return without(defaults, *dropped)

    @property
    def task(self) -> str:
        """The class, under `rlhf_nb.tasks`, of what the model is asked to do."""
        return "task:Task"

    def check_beside(self, others: Mapping[str, Mapping[str, Any]]) -> None:
        """Refuse to build on earlier lessons that have these settings."""


class Rehearsing(Settings):
    rehearse: bool = False
    """Give the verdict on the course's validation split, and leave the held-out one unseen."""


class Resumable(Settings):
    save_every: Count = 50
    """Steps between checkpoints. The last step is always saved."""
    resume: bool = False
    """Go on from the last checkpoint."""
    accept_changes: list[Name] = []
    """On resuming, the inputs that were changed on purpose, such as a mended `reward`."""

    @model_validator(mode="after")
    def _accept_only_inputs(self) -> Self:
        unknown = {*self.accept_changes} - {*INPUTS}
        refuse(unknown, f"accept_changes takes only these: {', '.join(INPUTS)}.")
        return self


class Building(Settings):
    builds_on: list[Name] = []
    """Earlier lessons' runs to use in place of the default ones, such as `relabel` or `ppo.2`."""


class Evaluating(Settings):
    eval_every: Count | None = None
    """Steps between evaluations, which also keep the best checkpoint."""


class Training(Resumable):
    need: ClassVar[str | None] = "prompts"

    model: Name
    """The starting model: a Hub id, a folder or `tiny:<architecture>`."""
    data: Name | None = None
    """A file, saved dataset or Hub id. By default the course's own data."""
    split: Name | None = None
    """The split of `data`, with an optional slice: `train[:200]`, or `[:200]` for a file."""
    eval_data: Name | None = None
    """Held-out data. By default a part of `data`, split by prompt."""
    eval_split: Name | None = None
    """The split of `eval_data`; given alone, a split of `data`."""
    eval_size: Annotated[int, Field(ge=2)] = 100
    """The most held-out rows to use."""
    first_rows: bool = False
    """Where only some rows are used, take the first, and not a sample from all over the data."""
    columns: dict[str, str] | None = None
    """Our column name to yours, for a shape that is not recognised. `ignore` names some to skip."""
    max_length: Annotated[int, Field(ge=8)] = 256
    """Tokens in a prompt and its reply together. With `data`, by default enough for its rows."""
    templated: bool = False
    """The rows already have the chat template, so they are used as they are, control tokens too."""
    template_options: dict[str, Any] | None = None
    """Variables for the chat template. Thinking is off unless `enable_thinking` is among them."""
    steps: Count | None = None
    """Rounds in PPO and GRPO, optimiser updates elsewhere. By default, what `passes` needs."""
    passes: Positive = 1
    """Passes over the training rows, where `steps` is unset."""
    minutes: Positive | None = None
    """A budget for each stage. With `data` and no other length it is 10, except on `full`."""
    batch_size: Count = 16
    """Rows per step in each process: prompts in PPO, OAIF and GRPO, replies in VAS."""
    micro_batch_size: Count | None = None
    """Rows per backward pass. It saves memory and leaves the result alone."""
    learning_rate: Weight = 1e-4
    """The optimiser's step size."""
    final_learning_rate: Weight | None = None
    """If set, the rate falls to this along a cosine."""
    schedule_steps: Count = 10_000
    """The optimiser updates that this fall takes."""
    optimiser: Literal["adamw", "adamw_8bit", "paged_adamw_8bit"] = "adamw"
    """With no weight decay, AdamW is Adam."""
    adam_betas: tuple[Decay, Decay] = (0.9, 0.999)
    """Adam's two decay rates."""
    adam_eps: Positive = 1e-8
    """Added to Adam's denominator."""
    weight_decay: Weight = 0
    """Decoupled weight decay."""
    max_grad_norm: Positive | None = None
    """Clips the gradient's norm."""
    lora_rank: Whole = 16
    """0 trains the weights themselves."""
    lora_alpha: Positive = 16
    """The adapter's output is scaled by alpha / rank."""
    lora_targets: Annotated[list[Name], Field(min_length=1)] = ["all-linear"]
    """Linear layers by name. `all-linear` is all but `lm_head`."""
    quantise: Literal["none", "auto", "nf4", "fp4", "int8"] = "none"
    """Frozen weights in 4 or 8 bits. `auto` is NF4 if that works; a CPU unpacks a small model."""
    attention: Name | None = None
    """The attention implementation, such as `sdpa` or `flash_attention_2`."""
    activation_checkpointing: bool = False
    """Trades time for memory."""
    trust_remote_code: bool = False
    """Lets a model's repository run its own Python."""
    plain_checkpoints: bool = False
    """Also write each checkpoint as a model that transformers or PEFT loads."""
    tracker: Literal["none", "tensorboard", "wandb"] = "none"
    """Where else each step is logged."""
    tracker_project: Name = "rlhf-nb"
    """The tracker's project name."""
    push_to: Name | None = None
    """A private Hub repository that receives the result."""
    push_checkpoints: bool = False
    """With `push_to`, also send the model at each checkpoint, as a commit."""

    @classmethod
    def adjusted(cls, defaults: Values, given: Values) -> Values:
        """A schedule keeps its shape at another rate, and does not end at 0 before the run does."""
        d = super().adjusted(defaults, given)
        rate, steps = given.get("learning_rate"), given.get("steps")
        if isinstance(rate, float) and d.get("final_learning_rate"):
            d["final_learning_rate"] *= rate / d["learning_rate"]
        if isinstance(steps, int) and d.get("final_learning_rate") == 0:
            d["schedule_steps"] = max(d["schedule_steps"], steps)
        if (
            given.get("data")
            and given.get("profile") != "full"
            and given.keys().isdisjoint(LENGTHS)
        ):
            d["minutes"] = 10
        if given.get("data") and isinstance(new := given.get("max_new_tokens"), int):
            d["max_length"] = max(d.get("max_length", 256), 2 * new)  # until the data is seen
        if os.path.isfile(f"{given.get('reward_model')}/reward_model.json"):
            d.pop("reward_template", None)  # it knows its own
        return d

    @property
    def trains(self) -> bool:
        return True

    @model_validator(mode="after")
    def _fit_the_data(self) -> Self:
        refuse(
            self.quantise != "none" and not self.lora_rank and self.trains,
            "Quantised weights train only through LoRA: raise lora_rank, or set quantise to none.",
        )
        refuse(
            self.learning_rate
            and self.final_learning_rate == 0
            and (self.steps or 0) > self.schedule_steps,
            f"The rate would be 0 after step {self.schedule_steps}. Start afresh, with as many "
            "schedule_steps as steps.",
        )
        refuse(self.split and not self.data, "split chooses a part of data, which is not set.")
        refuse(
            self.eval_split and not (self.data or self.eval_data),
            "eval_split chooses a part of data or eval_data, and neither is set.",
        )
        refuse(
            isinstance(self, Rehearsing) and self.rehearse and (self.data or self.eval_data),
            "rehearse is for the course's own data. With yours, set eval_data instead.",
        )
        return self
