"""Each lesson's own settings. Profiles supply the defaults that differ."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rlhf_nb.errors import InputError
from rlhf_nb.runs.lessons.common import (
    Count,
    Evaluating,
    Generating,
    Judged,
    Label,
    Name,
    OnTheDesk,
    Policy,
    Positive,
    Rehearsing,
    Resumable,
    Settings,
    Share,
    Training,
    Weight,
    Whole,
    refuse,
)


class Incomparable(InputError):
    """Lesson 06 has nothing fair to compare. A run of the whole course skips it."""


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
        refuse(self.passes != 1, "The evaluator's stream has no passes. Set examples or steps.")
        refuse(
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
        refuse(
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
    whole_groups: bool = False
    """Shuffle a prompt's replies into minibatches together, so that the prompt is read once."""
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
        refuse(
            self.top_k or self.top_p < 1,
            "PPO must score the distribution that it samples: leave top_k at 0 and top_p at 1.",
        )
        refuse(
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
    sweep_every: Count = 1
    """The sweep asks every n-th validation prompt."""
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
        refuse(batch % size, f"batch_size ({batch}) must be a multiple of minibatch_size ({size}).")
        refuse(
            self.steps and self.steps % updates,
            f"steps must be a multiple of the {updates} updates that a batch gives.",
        )
        return self


class OAIF(Generating, Evaluating):
    beta: Positive = 0.1
    """The KL weight."""
    samples_per_prompt: Annotated[int, Field(ge=2)] = 4
    """Replies drawn for each training prompt."""
    every_rule: bool = False
    """Rewrite each built-in training message by all eight rules, in one batch, and not by three."""
    vague_share: Share = 0
    """The share of the course's own warm-start answers that is replaced by a vague one."""
    cold_steps: Whole = 8
    """Updates in the demonstration of DPO without a warm start."""
    loss_type: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """DPO's own loss, or a variant."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0
    """The assumed share of wrong preferences, for the sigmoid loss."""
    annotator: Literal["similarity", "closest_n", "choice"] = "similarity"
    """Compare with the true instruction, with the n-th closest, or pick among the eight rules."""
    closest_n: Count | None = None
    """By default a quarter of the instructions."""
    prompt_style: Literal["short", "chat"] = "short"
    """Three lines, or two user turns with fenced texts."""

    @classmethod
    def voided(cls, given: Mapping[str, Any]) -> set[str]:
        """The eight rules are the course's own."""
        own = given.get("data") or given.get("eval_data")
        return super().voided(given) | ({"annotator"} if own else set())

    @model_validator(mode="after")
    def _know_the_rules(self) -> Self:
        own = self.data or self.eval_data
        refuse(
            own and self.annotator == "choice" and not (self.reward or self.reward_model),
            "The annotator `choice` knows only the course's rules. Set annotator to similarity.",
        )
        return self


class Compare(OnTheDesk, Resumable):
    steps: Count = 24
    """Optimiser updates of each method that trains here."""
    batch_size: Count = 8
    """Their prompts per update."""
    micro_batch_size: Count | None = None
    """Rows per backward pass. It saves memory and leaves the result alone."""
    learning_rate: Weight = 1e-4
    """The rate of both kinds of DPO, and of GRPO."""
    beta: Positive = 0.1
    """DPO's KL weight."""
    lora_rank: Whole = 8
    """For the methods that train here. 0 trains the same weights as PPO did."""
    sft_learning_rate: Weight = 1e-4
    """The rate of fine-tuning on the best samples, which takes as many updates as DPO."""
    best_of: Annotated[list[Count], Field(min_length=1)] = [2, 4, 16]
    """The values of N."""
    eval_size: Annotated[int, Field(ge=2)] = 100
    """The most held-out prompts to use."""
    eval_samples: Count = 1
    """Replies drawn for each held-out prompt, at each point."""
    save_every: Count = 8
    """Steps between checkpoints, which are also the points on the frontier."""

    @model_validator(mode="after")
    def _share_a_start(self) -> Self:
        if self.profile == "full":
            raise Incomparable(
                "compare needs one starting policy and one reward, and the full profile's recipes "
                "each have their own. Use the laptop profile."
            )
        return self


class DPO(Judged, Evaluating):
    beta: Positive = 0.1
    """The KL weight."""
    loss: Literal["dpo", "ipo"] = "dpo"
    """DPO widens each pair's margin without end. IPO aims for a margin of 1 / (2 `beta`)."""
    chosen_weight: Weight = 0
    """The weight of the chosen reply's likelihood, which is added to the loss."""
    top_blocks: Count = 4
    """The blocks that train, where `lora_rank` is 0."""
    micro_batch_size: Count | None = 2
    """Pairs per backward pass. It saves memory and leaves the result alone."""
    constitution: bool = False
    """With no reward given, let lesson 01's evaluator label the pairs by their tone."""
    answerless_every: Whole = 0
    """On the desk, every so many pairs reject a reply with no answer in the remedy. 0: none."""
    baselines: bool | None = None
    """Also train by DPO alone, and on the chosen replies alone. By default, only on the desk."""

    @classmethod
    def voided(cls, given: Mapping[str, Any]) -> set[str]:
        """The small profiles' recipes are fitted to the desk."""
        fitted = {"steps", "learning_rate", "lora_rank", "chosen_weight", "constitution"}
        fitted |= {"micro_batch_size", "sample_batch_size"}  # its texts are short
        own = given.get("data") and given.get("profile") != "full"
        return super().voided(given) | (fitted if own else set())


class GRPO(Generating, Rehearsing, Evaluating):
    advantage: Literal["grpo", "rloo", "reinforce"] = "grpo"
    """The baseline: the group's mean, the mean of its other replies, or none."""
    divide_by_deviation: bool = True
    """With `grpo`, divide each group's advantages by its standard deviation."""
    divide_by_length: bool | None = None
    """Average a reply's loss over its tokens, in place of summing. By default only with `grpo`."""
    beta: Weight = 0
    """The KL weight. `grpo` adds the KL to the loss, and the others take it from the score."""
    clip: Positive = 0.2
    """ε of the policy loss. It acts only from the second epoch."""
    epochs: Count = 1
    """Updates on each batch of replies."""
    samples_per_prompt: Annotated[int, Field(ge=2)] = 8
    """The size of a group."""
    answer_check: Literal["auto", "number", "exact"] = "auto"
    """With no reward: compare the last number, or the whole reply. `auto` goes by the answer."""
    answer_column: Name | None = None
    """The column that it checks against. By default `answer`, `solution`, `target` or the reply."""
    pass_prompts: Annotated[int, Field(ge=2)] = 24
    """The held-out prompts on which pass@k is measured."""
    pass_samples: Count = 16
    """The replies to each of them, and so the largest k."""
    hard_steps: Whole = 2
    """Rounds of the demonstration on sums that are too hard."""

    @classmethod
    def voided(cls, given: Mapping[str, Any]) -> set[str]:
        """The profile's template is its own model's."""
        return super().voided(given) | ({"template"} if "model" in given else set())

    @model_validator(mode="after")
    def _score_what_is_sampled(self) -> Self:
        refuse(
            self.top_k or self.top_p < 1,
            "GRPO must score the distribution that it samples: leave top_k at 0 and top_p at 1.",
        )
        return self


class Overopt(Generating, Rehearsing):
    steps: Count = 100
    """Optimiser updates of each proxy."""
    proxy_model: Name
    """The frozen model whose reading of a reply every proxy starts from."""
    proxy_template: Name | None = None
    """How it is fed, as in `reward_template`. By default the reply; with `data`, the prompt too."""
    labels: Annotated[list[Count], Field(min_length=1)] = [32, 256, 2048]
    """The numbers of labelled pairs that proxies are fitted to."""
    repeats: Annotated[int, Field(ge=2)] = 8
    """Proxies for each number, each with labels of its own. Also the ensemble's size."""
    prior: Weight = 10
    """Times a proxy's squared weights, over its number of labels, is added to its loss."""
    label_temperature: Positive = 1
    """Divides the gold reward in the labels' log-odds. The higher, the noisier they are."""
    length_bias: float = 1
    """The planted bias: the log-odds that a biased labeller gives for each extra word."""
    label_prompts: Count = 512
    """The training prompts whose replies are labelled."""
    pool_prompts: Annotated[int, Field(ge=2)] = 32
    """The validation prompts in the pool, and as many held-out ones."""
    pool_size: Annotated[int, Field(ge=2)] = 256
    """The replies to each of those, and so the largest N."""
    samples_per_prompt: Annotated[int, Field(ge=2)] = 8
    """Replies drawn for each training prompt."""

    @model_validator(mode="after")
    def _have_a_gold_reward(self) -> Self:
        refuse(
            self.data and not (self.reward or self.reward_model),
            "With your own data, set reward or reward_model. It serves as the gold reward.",
        )
        refuse(
            self.eval_data and not (self.reward or self.reward_model),
            "The gold rule knows only the desk. With eval_data, set reward or reward_model.",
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
