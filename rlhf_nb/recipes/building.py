"""From settings to the objects that every lesson builds."""

import math
from dataclasses import replace
from typing import Any

import torch

from rlhf_nb.maths import KLController, ScoreScaler
from rlhf_nb.methods.ppo import PPOConfig
from rlhf_nb.models import LanguageModel, Loading, Sampling
from rlhf_nb.models.hardware import Hardware, choose_hardware
from rlhf_nb.runs import processes
from rlhf_nb.runs.lessons.common import Generating, Training
from rlhf_nb.runs.lessons.schema import DPO, OAIF, PPO


def loading(settings: Training, **given: Any) -> Loading:
    s = settings
    options = Loading(
        precision=s.precision,
        quantise=s.quantise,
        template=s.template if isinstance(s, Generating) else "auto",
        max_length=s.max_length,
        attention=s.attention,
        activation_checkpointing=s.activation_checkpointing,
        trust_remote_code=s.trust_remote_code,
        template_options=s.template_options,
        templated=s.templated,
    )
    return replace(options, **given)


def steps_for(settings: Training, rows: int) -> int:
    """`steps` if it is set, else enough batches for `passes` over this many rows."""
    s = settings
    return s.steps or math.ceil(s.passes * rows / s.batch_size / processes.count())


def trainable(start: LanguageModel, s: Training) -> LanguageModel:
    """A fresh copy to train: a LoRA adapter or, at rank 0, the top blocks (in some, all)."""
    if s.lora_rank:
        return start.with_lora(**lora_options(s))
    return start.with_top_blocks(s.top_blocks if isinstance(s, PPO | DPO) else len(start.blocks))


def sampling_for(s: Generating, model: LanguageModel) -> Sampling:
    """The sampling settings. By default a reply stops where its template's turn would end."""
    last_turn = model.codec.render("?").rpartition("?")[2]
    ends = {"\nAgent:": "\n", "\nAssistant:": "\nHuman:", "<|im_start|>assistant": "<|im_end|>"}
    usual = [end for opening, end in ends.items() if opening in last_turn]
    stop = usual if s.stop is None else s.stop
    trim = isinstance(s, OAIF) and s.template == "auto"  # its prompts end in "Instruction:"
    return Sampling(
        s.max_new_tokens, s.temperature, s.top_k, s.top_p, tuple(stop), s.sample_batch_size, trim
    )


def ppo_config(s: PPO, sampling: Sampling, controller: KLController) -> PPOConfig:
    """A fresh configuration, whose scaler has seen no score yet."""
    return PPOConfig(
        sampling,
        controller,
        ScoreScaler(s.scaling, clip_before=s.score_clip, ref_std=s.ref_std),
        samples_per_prompt=s.samples_per_prompt,
        centre=s.centre,
        unfinished_penalty=s.unfinished_penalty,
        epochs=s.epochs,
        minibatch_size=s.minibatch_size,
        gamma=s.gamma,
        lam=s.lam,
        clip=s.clip,
        value_clip=s.value_clip,
        value_weight=s.value_weight,
        whole_groups=s.whole_groups,
    )


def prepare_hardware(precision: str) -> Hardware:
    """Choose the device and precision. Call it before any tensor work, so that all threads obey."""
    # Gradients of unlikely tokens fall below 1e-38, where a CPU multiplies many times slower.
    # Rounding them to 0 affects the whole process, so lessons do it and the library does not.
    torch.set_flush_denormal(True)
    torch.set_printoptions(precision=2, sci_mode=False, linewidth=150, threshold=200)
    return choose_hardware(precision)


def lora_options(s: Training) -> dict[str, Any]:
    return {"rank": s.lora_rank, "alpha": s.lora_alpha, "targets": s.lora_targets, "seed": s.seed}
