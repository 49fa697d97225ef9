"""Every setting, with its type, range and meaning. Profiles supply the defaults that differ.

A stored run that lacks a setting takes the default written here. So a new setting's default is
whatever happened before there was such a setting.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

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

MODELS = ("model", "reward_model", "reward_base", "value_model", "evaluator")
INPUTS = (*MODELS, "data", "eval_data", "reward", "judge")  # each may name a local file or folder
_SCHEDULE = ("final_learning_rate", "schedule_steps")
_VOIDS = {
    "data": (
        *("split", "eval_data", "eval_split", "data_weights", "columns"),
        *("unfinished_penalty", *_SCHEDULE),
    ),
    "eval_data": ("eval_split",),
    "learning_rate": _SCHEDULE,
    "passes": ("steps", *_SCHEDULE),
    "examples": ("steps", *_SCHEDULE),
    "reward": ("reward_model", "reward_base"),
    "reward_model": ("reward_base",),
}


class Incomparable(InputError):
    """Lesson 06 has nothing fair to compare. A run of the whole course skips it."""


def _refuse(condition: object, message: str) -> None:
    if condition:
        raise InputError(message)


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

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
    def voided(cls, given: Mapping[str, Any]) -> set[str]:
        """A profile's defaults that fit only its own run, and so go if the user has given these."""
        return {
            name for key in given if given[key] or key == "data" for name in _VOIDS.get(key, ())
        }


class OnTheDesk(Settings):
    desk: Literal["cases", "messages"] = "messages"
    """Every profile takes `cases`, which have notes. `messages` have none, and serve older runs."""
    rehearse: bool = False
    """Give the verdict on the desk's validation split, and leave the held-out one unseen."""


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
        _refuse(unknown, f"accept_changes takes only these: {', '.join(INPUTS)}.")
        return self


class Evaluating(Settings):
    eval_every: Count | None = None
    """Steps between evaluations, which also keep the best checkpoint."""


class Training(Resumable):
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
    columns: dict[str, str] | None = None
    """Our column name to yours, for a shape that is not recognised."""
    max_length: Annotated[int, Field(ge=8)] = 256
    """Tokens in a prompt and its reply together. With `data`, by default enough for its rows."""
    templated: bool = False
    """The rows already have the chat template, so they are used as they are, control tokens too."""
    template_options: dict[str, Any] | None = None
    """Variables for the chat template. Thinking is off unless `enable_thinking` is among them."""
    steps: Count | None = None
    """Rollout rounds in PPO, optimiser updates elsewhere. By default, what `passes` needs."""
    passes: Positive = 1
    """Passes over the training rows, where `steps` is unset. The evaluator counts `examples`."""
    batch_size: Count = 16
    """Rows per step in each process: prompts in PPO and OAIF, replies in VAS."""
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
    """Frozen weights in 4 or 8 bits. `auto` is NF4 where bitsandbytes works."""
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

    @property
    def trains(self) -> bool:
        return True

    @model_validator(mode="after")
    def _fit_the_data(self) -> Self:
        _refuse(
            self.quantise != "none" and not self.lora_rank and self.trains,
            "Quantised weights train only through LoRA: raise lora_rank, or set quantise to none.",
        )
        _refuse(self.split and not self.data, "split chooses a part of data, which is not set.")
        _refuse(
            self.eval_split and not (self.data or self.eval_data),
            "eval_split chooses a part of data or eval_data, and neither is set.",
        )
        _refuse(
            isinstance(self, OnTheDesk) and self.rehearse and (self.data or self.eval_data),
            "rehearse is for the support desk. With your own data, set eval_data instead.",
        )
        return self


class Generating(Training):
    template: Name = "auto"
    """`auto`, `desk`, `dialogue`, `plain`, `chatml` or a Jinja chat template."""
    max_new_tokens: Count = 24
    """The longest reply. With `data`, by default enough for its written replies."""
    temperature: Positive = 1.0
    """Divides the logits when sampling."""
    top_k: Whole = 0
    """Sample among this many tokens; 0 for all. Refused in PPO."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample within this much probability. Refused in PPO."""
    stop: list[Name] | None = None
    """Strings that end a reply. By default, the start of the template's next turn."""
    samples_per_prompt: Count = 4
    """Replies drawn for each training prompt."""
    sample_batch_size: Count = 64
    """Replies decoded at once."""
    reward: Name | None = None
    """`file.py:function`, a chat model's `judge.toml`, or a rubric file."""
    judge: Name | None = None
    """The same, for the held-out verdict only."""
    reward_model: Name | None = None
    """A classifier whose score is the reward. In `ppo` and `vas`, by default lesson 02's."""
    reward_template: Name | None = None
    """How it is fed: `chat`, `pair`, or a text of `{prompt}`, `{reply}` and `{eos}`."""
    reward_label: Label | None = None
    """If it has several labels, the one whose log-odds are the reward."""
    reward_precision: Literal["auto", "float32", "bfloat16", "float16"] | None = None
    """By default `precision`."""
    evaluator: Name | None = None
    """The model that answers a rubric. By default lesson 01's."""
    embedder: Name = "words"
    """The sentence-transformers model in rewards; `words` counts shared words instead."""
    warm_start: bool | None = None
    """Fine-tune on written replies first. By default, except for a shipped start or chat model."""
    warm_start_steps: Count = 24
    """The warm start's optimiser updates."""
    warm_start_batch_size: Count = 16
    """Its rows per update."""
    warm_start_learning_rate: Positive = 1e-3
    """Its rate, for a LoRA adapter of rank 16 that is then merged."""

    @model_validator(mode="after")
    def _leave_room(self) -> Self:
        new, most = self.max_new_tokens, self.max_length
        _refuse(new + 2 > most, f"max_new_tokens ({new}) leaves no room in max_length ({most}).")
        _refuse(self.reward and self.reward_model, "Give reward or reward_model, not both.")
        return self


class Policy(Generating, OnTheDesk):
    gold: Literal["models", "rules"] = "models"
    """The support desk's judge of warmth: the shipped classifier, or word lists."""
    relevance_weight: Weight = 4
    """In the support desk's reward, the weight of relevance: using the note's words."""
    fit_weight: Weight = 0
    """In the support desk's reward, the weight of warmth that fits the news."""
    eval_samples: Count = 2
    """Replies drawn for each held-out prompt."""
    gamma: Share = 1.0
    """The discount."""
    lam: Share = 0.95
    """λ of GAE and TD(λ)."""
    epochs: Count = 1
    """Passes over each batch of replies."""
    minibatch_size: Count | None = None
    """Replies per optimiser update. By default the whole batch."""
    scaling: Literal["running", "normalise", "ref", "none"] = "none"
    """Divide scores by their running deviation, also centre them, divide by `ref_std`, or not."""
    ref_std: Positive | None = None
    """By default the deviation of the first batch."""
    score_clip: Positive | None = None
    """Bounds scores: before scaling in PPO, after it in VAS."""
    unfinished_penalty: Weight = 0
    """Taken from the score of a reply that was cut off."""

    @property
    def names_a_reward(self) -> bool:
        return bool(self.reward or self.reward_model)

    @model_validator(mode="after")
    def _have_a_reward(self) -> Self:
        _refuse(
            self.data and not self.names_a_reward,
            "With your own data, set reward or reward_model: lesson 02's model knows only the "
            "support desk.",
        )
        return self


class Evaluator(Training, OnTheDesk):
    data: Annotated[list[Name], Field(min_length=1)] | None = None  # type: ignore[assignment]
    """One source or several, to be mixed. By default the course's own questions."""
    data_weights: list[Positive] | None = None
    """Each source's share of the mix. By default equal."""
    examples: Count = 100_000
    """Training rows over all processes, where `steps` is unset."""
    loss_on: Literal["answer", "all"] = "answer"
    """Which tokens count in the loss."""
    negations: Share = 1
    """The share of training replies also asked about as rude or curt. At 0, no held-out one is."""
    shuffle_buffer: Count = 1000
    """Rows held for shuffling each stream."""
    memory_probe: bool = False
    """Try the largest possible batch before training."""
    reward: Name | None = None
    """The rubric file to demonstrate. By default the support desk's."""

    @classmethod
    def voided(cls, given: Mapping[str, Any]) -> set[str]:
        """It does not count in passes."""
        return super().voided(given) - (set() if given.get("examples") else {"steps"})

    @model_validator(mode="after")
    def _fit_a_stream(self) -> Self:
        _refuse(self.passes != 1, "The evaluator's stream has no passes. Set examples or steps.")
        _refuse(
            self.data_weights and len(self.data_weights) != (len(self.data) if self.data else 4),
            "data_weights needs one weight for each source in data (the course's own has four).",
        )
        return self


class Relabel(Training, OnTheDesk):
    reward_model: Name | None = None
    """A classifier to relabel with. Nothing is then trained."""
    reward_template: Name | None = None
    """How the model is fed: `chat`, `pair`, or a text of `{prompt}`, `{reply}` and `{eos}`."""
    reward_label: Label | None = None
    """If `reward_model` has several labels, the one whose log-odds are the score."""
    noise: Annotated[float, Field(ge=0, lt=0.5)] = 0.25
    """The share of the course's own labels that is flipped. Your data is left alone."""
    train_size: Count = 20_000
    """The most rows to train on. All rows are relabelled."""
    folds: Count = 1
    """From 2 up, each training row is scored by a model that never saw its prompt."""
    margin: Weight = 0
    """Pairs whose scores lie this close keep their label."""

    @property
    def trains(self) -> bool:
        return not self.reward_model

    @model_validator(mode="after")
    def _train_for_folds(self) -> Self:
        _refuse(
            self.reward_model and self.folds > 1,
            "folds trains models, so it cannot go with reward_model.",
        )
        return self


class PPO(Policy, Evaluating):
    beta: Weight = 0.05
    """The KL weight at the start."""
    kl_target: Positive | None = None
    """The KL per reply that the controller steers to. Unset, `beta` is fixed."""
    kl_horizon: Count = 10_000
    """The rollouts over which the controller can move `beta` by a fifth."""
    clip: Positive = 0.2
    """ε of the policy loss."""
    value_clip: Positive = 0.2
    """ε of the value loss."""
    value_weight: Weight = 1.0
    """The value loss's weight."""
    top_blocks: Count = 4
    """The blocks that train, where `lora_rank` is 0."""
    delta: bool = True
    """Subtract the score of the data's own answer, where it has one."""
    centre: bool = True
    """Subtract each prompt's mean score, where it has several samples."""
    hack_steps: Whole = 8
    """Rounds of the hacking demonstration."""
    kl_alone: bool = False
    """Repeat the demonstration with the KL term, and nothing else repaired."""
    reward_base: Name | None = None
    """With no reward given, train a reward model from this one on the pairs in `data`."""
    score_on_main: bool = False
    """With several processes, load the reward on the first only."""

    @property
    def names_a_reward(self) -> bool:
        return super().names_a_reward or bool(self.reward_base)

    @classmethod
    def voided(cls, given: Mapping[str, Any]) -> set[str]:
        no_kl = given.get("beta") in (0, "0", "0.0")  # so nothing for the controller to do
        return super().voided(given) | ({"kl_target"} if no_kl else set())

    @model_validator(mode="after")
    def _suit_ppo(self) -> Self:
        _refuse(
            self.top_k or self.top_p < 1,
            "PPO must score the distribution that it samples: leave top_k at 0 and top_p at 1.",
        )
        _refuse(
            self.kl_target and not self.beta,
            'kl_target cannot act while beta is 0. Set kl_target to "null".',
        )
        return self


class VAS(Policy):
    value_model: Name | None = None
    """What the value model starts from. By default the starting policy."""
    value_blocks: Count | None = None
    """Keep only its first blocks."""
    value_samples: Whole = 768
    """Replies to draw and learn from. 0 learns from the replies in `data`."""
    whiten_rewards: bool = False
    """Divide each batch's scores by their standard deviation."""
    candidates: Count = 20
    """k: the likeliest tokens, which are valued."""
    strength: float | None = None
    """The paper's β. By default the best of `strengths` on the validation split."""
    strengths: Annotated[list[float], Field(min_length=1)] = [1, 2, 4]
    """The strengths to sweep."""
    relevance_mix: Annotated[float, Field(ge=0)] = 1
    """On the support desk, the relevance model's strength as a multiple of the warmth model's."""

    @property
    def updates_per_batch(self) -> int:
        return self.epochs * self.batch_size // (self.minibatch_size or self.batch_size)

    @classmethod
    def voided(cls, given: Mapping[str, Any]) -> set[str]:
        """The profile's template is its own model's."""
        return super().voided(given) | ({"template"} if "model" in given else set())

    @model_validator(mode="after")
    def _fill_batches(self) -> Self:
        batch, size, updates = self.batch_size, self.minibatch_size or 1, self.updates_per_batch
        _refuse(
            batch % size, f"batch_size ({batch}) must be a multiple of minibatch_size ({size})."
        )
        _refuse(
            self.steps and self.steps % updates,
            f"steps must be a multiple of the {updates} updates that a batch gives.",
        )
        return self


class OAIF(Generating, Evaluating):
    beta: Positive = 0.1
    """The KL weight."""
    samples_per_prompt: Annotated[int, Field(ge=2)] = 4
    """Replies drawn for each training prompt."""
    vague_share: Share = 0
    """The share of the course's own warm-start answers that is replaced by a vague one."""
    cold_steps: Whole = 8
    """Updates in the demonstration of DPO without a warm start."""
    loss_type: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """DPO's own loss, or a variant."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0
    """The assumed share of wrong preferences, for the sigmoid loss."""
    annotator: Literal["similarity", "closest_n"] = "similarity"
    """Compare with the true instruction, or with the n-th closest of all. `reward` replaces it."""
    closest_n: Count | None = None
    """By default a quarter of the instructions."""
    prompt_style: Literal["short", "chat"] = "short"
    """Three lines, or two user turns with fenced texts."""


class Compare(OnTheDesk, Resumable):
    steps: Count = 24
    """Optimiser updates of online DPO."""
    batch_size: Count = 8
    """Its prompts per update."""
    micro_batch_size: Count | None = None
    """Its pairs per backward pass. It saves memory and leaves the result alone."""
    learning_rate: Weight = 1e-4
    """Its rate."""
    beta: Positive = 0.1
    """Its KL weight."""
    lora_rank: Whole = 8
    """For DPO and for fine-tuning. 0 trains the same weights as PPO did."""
    sft_learning_rate: Weight = 1e-4
    """The rate of fine-tuning on the best samples, which takes as many updates as DPO."""
    best_of: Annotated[list[Count], Field(min_length=1)] = [2, 4, 16]
    """The values of N."""
    eval_size: Annotated[int, Field(ge=2)] = 100
    """The most held-out prompts to use."""
    eval_samples: Count = 1
    """Replies drawn for each held-out prompt, at each point."""
    save_every: Count = 8
    """Steps between checkpoints, which are also DPO's points on the frontier."""

    @model_validator(mode="after")
    def _share_a_start(self) -> Self:
        if self.profile == "full":
            raise Incomparable(
                "compare needs one starting policy and one reward, and the full profile's recipes "
                "each have their own. Use the laptop profile."
            )
        return self


class Workbench(Settings):
    model: Name | None = None
    """A language model to open beside the finished runs."""
    reward_model: Name | None = None
    """A classifier to open."""
    reward_template: Name | None = None
    """How it is fed: `chat`, `pair`, or a text of `{prompt}`, `{reply}` and `{eos}`."""
    reward_label: Label | None = None
    """If it has several labels, the one whose log-odds are the reward."""
    reward: Name | None = None
    """`file.py:function`, a chat model's `judge.toml` that scores, or a rubric file."""
    data: Name | None = None
    """Pairs to browse and label. By default lesson 02's."""
    split: Name | None = None
    """The split of `data`, with an optional slice."""
    columns: dict[str, str] | None = None
    """Our column name to yours, for a shape that is not recognised."""
