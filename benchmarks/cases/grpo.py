"""A step of GRPO on lesson 07's sums, against TRL's `GRPOTrainer`."""

from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.common import (
    DryRun,
    Endless,
    Setup,
    Side,
    StepClock,
    as_if_trained,
    gradient_norms,
    lora,
    noise,
    padded,
    spread,
)
from rlhf_nb.methods.grpo import GRPOConfig, grpo
from rlhf_nb.models.samples import Sampling
from rlhf_nb.records import Row
from rlhf_nb.rewards import AnswerCheck, Reward
from rlhf_nb.tasks.sums import orders
from rlhf_nb.training.optimiser import Optimiser

PROMPTS, EACH, NEW, RANK, ALPHA, MICRO_BATCH, MAX_LENGTH = 6, 8, 16, 8, 32, 24, 256
PEER_PARTS = 12  # on a CPU, TRL is quickest in small micro-batches


def _lesson(setup: Setup) -> Setup:
    return replace(setup, full_size="HuggingFaceTB/SmolLM2-135M-Instruct", template="chatml")


def _rows() -> list[Row]:
    return spread((row for row in orders() if row["split"] == "train"), PROMPTS)


def _written(row: Row) -> list[Row]:
    """The check's group: right and wrong replies, of several lengths."""
    openings = ["", "It is $", "The total is $"]
    return [row | {"reply": f"{openings[i % 3]}{row['answer'] + i // 2}."} for i in range(EACH)]


def _reward() -> Reward:
    """The lesson's, with its ties broken: ours would skip a silent group, and TRL would not."""
    return AnswerCheck().then(lambda scores: scores + 0.01 * noise("ties", scores.shape))


def ours(setup: Setup) -> Side:
    reference = _lesson(setup).ours(MAX_LENGTH, Endless)
    policy, rows, reward = reference.with_lora(RANK, ALPHA), _rows(), _reward()
    trainable = as_if_trained(policy.model)
    optimiser = Optimiser(policy, 1e-5, max_grad_norm=1.0, micro_batch_size=MICRO_BATCH)
    config = GRPOConfig(Sampling(NEW), EACH)

    def check() -> dict[str, Tensor]:
        samples, dry = policy.encode(_written(rows[0])), DryRun(policy)
        with patch.object(policy, "sample", return_value=samples):
            stats = next(grpo(policy, reference, reward, [rows[:1]], dry, config))
        return {
            "policy": policy.logprobs(samples)[samples.mask],
            "advantages": torch.tensor(stats["details"]["groups"][0]["advantages"]),
            "gradient norms": dry.norms,
            "trainable": trainable,
        }

    def run() -> int:
        stats = next(grpo(policy, reference, reward, [rows], optimiser, config))
        return round(stats["length"] * PROMPTS * EACH * (1 - stats["silent"]))

    return Side(check, run, data="sums")


def peer(setup: Setup) -> Side:
    import trl
    from datasets import Dataset

    setup, rows, scorer = _lesson(setup), _rows(), _reward()
    codec = setup.codec(MAX_LENGTH)
    examples = [row | {"prompt": codec.render(row["prompt"])} for row in rows]
    drawn: list[int] = []

    def reward(
        prompts: list[str], completions: list[str], completion_ids: Any, answer: list[int], **_: Any
    ) -> list[float]:
        drawn.append(sum(map(len, completion_ids)))
        return scorer(prompts, completions, [{"answer": total} for total in answer]).tolist()

    config = trl.GRPOConfig(
        **setup.trainer_settings(PROMPTS * EACH, PEER_PARTS),
        num_generations=EACH,
        max_completion_length=NEW,
        generation_kwargs={"min_new_tokens": NEW},
        loss_type="grpo",
        max_steps=1,
    )
    codec.tokenizer.add_bos_token = False  # the template writes it, where there is one
    trainer = trl.GRPOTrainer(
        setup.plain(),
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(examples),
        processing_class=codec.tokenizer,
        peft_config=lora(RANK, ALPHA),
    )
    trainable = as_if_trained(trainer.model)

    def check() -> dict[str, Tensor]:
        samples = setup.ours(MAX_LENGTH).encode(_written(rows[0]))
        model = trainer.model.eval()  # so that the loss is not shared out over micro-batches
        fixed = [sample.reply_ids for sample in samples], None, None
        with patch.object(trainer, "_generate_single_turn", return_value=fixed):
            inputs = trainer._generate_and_score_completions(examples[:1] * EACH)
        trainer.compute_loss(model, inputs).backward()
        whole = padded([sample.prompt_ids + sample.reply_ids for sample in samples], 0, "right")
        width = samples.mask.shape[1]
        logprobs = trainer._get_per_token_logps_and_entropies(model, *whole.values(), width)[0]
        return {
            "policy": logprobs[samples.mask],
            "advantages": inputs["advantages"],
            "gradient norms": gradient_norms(model),
            "trainable": trainable,
        }

    def run() -> int:
        drawn.clear()
        trainer.train()
        return sum(drawn)

    return Side(check, run, f"GRPOTrainer, TRL {trl.__version__}", clock=StepClock.of(trainer))
