"""A step of online DPO, against TRL's `OnlineDPOTrainer`."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.common import (
    PUBLIC,
    Endless,
    Setup,
    Side,
    StepClock,
    as_if_trained,
    desk,
    lora,
    padded,
    source,
    spread,
)
from rlhf_nb.methods.oaif import oaif
from rlhf_nb.models.samples import Sample, Samples, Sampling
from rlhf_nb.records import Row, read_rows
from rlhf_nb.rewards import Embedder, Reward, instruction_similarity
from rlhf_nb.tasks.reverse_prompting import RULES, as_question
from rlhf_nb.training.optimiser import Optimiser

PROMPTS, NEW, RANK, ALPHA, BETA, MAX_LENGTH = 8, 14, 8, 32, 0.1, 256
SAMPLING: dict[str, Any] = {"max_new_tokens": NEW, "temperature": 0.9, "top_k": 50, "top_p": 0.9}
DEFACTO = PUBLIC / "rewrite" / "defacto_train.jsonl"
FIXED = [[100, 101, 102], [103, 104, 105]]  # the check's replies


def _rows() -> list[Row]:
    if DEFACTO.is_file():
        rows = list(read_rows(DEFACTO, "rewrites"))
    else:
        rows = [
            {"original_text": text, "rewritten_text": rule(text), "prompt": instruction}
            for text in (row["message"] for row in desk())
            for instruction, rule in RULES.items()
        ]
    questions = (as_question(row, "short") for row in rows)
    return spread(({"prompt": q["prompt"], "reply": q["reply"]} for q in questions), PROMPTS)


def _annotator(setup: Setup) -> Reward:
    """The lesson's, with its ties broken: ours would skip a tied pair, and TRL would not."""
    embedder = Embedder("words" if setup.tiny else "sentence-transformers/all-MiniLM-L12-v2", 0)
    return instruction_similarity(embedder).then(lambda s: s + 1e-4 * torch.rand_like(s))


def ours(setup: Setup) -> Side:
    reference = setup.ours(MAX_LENGTH, Endless)
    policy, rows, annotator = reference.with_lora(RANK, ALPHA), _rows(), _annotator(setup)
    trainable = as_if_trained(policy.model)
    optimiser = Optimiser(policy, 1e-5, max_grad_norm=1.0, micro_batch_size=setup.micro_batch(4))
    sampling = Sampling(**SAMPLING)

    @torch.no_grad()
    def check() -> dict[str, Tensor]:
        prompt = policy.codec.encode_prompt(rows[0]["prompt"], NEW)
        samples = Samples([Sample(rows[0], "", prompt, reply) for reply in FIXED], policy.device)
        return {
            "policy": policy.logprobs(samples),
            "reference": reference.logprobs(samples),
            "trainable": trainable,
        }

    def run() -> int:
        parts = policy, reference, annotator, [rows], optimiser, sampling
        stats = next(oaif(*parts, samples_per_prompt=2, beta=BETA))
        return int(2 * NEW * (PROMPTS - stats["ties"]))

    # Two replies that read the same still tie, so allow for one such pair in a step.
    return Side(check, run, data=source(DEFACTO), slack=1 / PROMPTS)


def peer(setup: Setup) -> Side:
    import trl
    from datasets import Dataset
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    codec, rows, annotator = setup.codec(MAX_LENGTH), _rows(), _annotator(setup)
    drawn: list[int] = []

    def reward(
        prompts: list[str], completions: list[str], completion_ids: Any, reply: list[str], **_: Any
    ) -> list[float]:
        drawn.append(sum(map(len, completion_ids)))
        return annotator(prompts, completions, [{"reply": text} for text in reply]).tolist()

    config = OnlineDPOConfig(
        **setup.trainer_settings(PROMPTS, parts=2),
        **SAMPLING,
        generation_kwargs={"min_new_tokens": NEW},
        beta=[BETA],
        max_length=MAX_LENGTH,
        max_steps=1,
    )
    trainer = OnlineDPOTrainer(
        setup.plain(),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list([r | {"prompt": codec.render(r["prompt"])} for r in rows]),
        processing_class=codec.tokenizer,
        peft_config=lora(RANK, ALPHA),
    )
    trainable = as_if_trained(trainer.model)

    @torch.no_grad()
    def check() -> dict[str, Tensor]:
        prompts = [codec.encode_prompt(rows[0]["prompt"], NEW)] * len(FIXED)
        left, right = (
            padded(prompts, 0, "left", setup.device),
            padded(FIXED, 0, "right", setup.device),
        )
        inputs = *left.values(), *right.values()
        policy = trainer._forward(trainer.model, *inputs)
        with trainer.model.disable_adapter():
            reference = trainer._forward(trainer.model, *inputs)
        return {"policy": policy, "reference": reference, "trainable": trainable}

    def run() -> int:
        drawn.clear()
        trainer.train()
        return sum(drawn)

    return Side(check, run, f"OnlineDPOTrainer, TRL {trl.__version__}", clock=StepClock.of(trainer))
