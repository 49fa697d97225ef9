"""A step of GRPO on lesson 07's sums, against TRL's `GRPOTrainer`."""

from dataclasses import dataclass, replace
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

RANK, ALPHA = 8, 32


@dataclass
class Work:
    """One step. Each row gets a group of as many replies as `written` has."""

    rows: list[Row]
    written: list[str]  # the check's replies to the first row, of several lengths and scores
    scorer: Reward
    new: int
    max_length: int
    micro_batch: int
    peer_parts: int  # on a CPU, TRL is quickest in small micro-batches

    def group(self) -> list[Row]:
        return [self.rows[0] | {"reply": reply} for reply in self.written]

    def reward(self) -> Reward:
        """With its ties broken: ours would skip a silent group, and TRL would not."""
        return self.scorer.then(lambda scores: scores + 0.01 * noise("ties", scores.shape))


def our_side(setup: Setup, work: Work) -> Side:
    reference = setup.chat().ours(work.max_length, Endless)
    policy, rows, reward = reference.with_lora(RANK, ALPHA), work.rows, work.reward()
    trainable = as_if_trained(policy.model)
    at_once = setup.micro_batch(work.micro_batch)
    optimiser = Optimiser(policy, 1e-5, max_grad_norm=1.0, micro_batch_size=at_once)
    config = GRPOConfig(Sampling(work.new), len(work.written))

    def check() -> dict[str, Tensor]:
        samples, dry = policy.encode(work.group()), DryRun(policy)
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
        return round(stats["length"] * len(rows) * len(work.written) * (1 - stats["silent"]))

    return Side(check, run)


def peer_side(setup: Setup, work: Work) -> Side:
    import trl
    from datasets import Dataset

    setup, each, scorer = setup.chat(), len(work.written), work.reward()
    codec = setup.codec(work.max_length)
    rows = {codec.render(row["prompt"]): row for row in work.rows}
    examples = [{"prompt": prompt} for prompt in rows]
    drawn: list[int] = []

    def reward(
        prompts: list[str], completions: list[str], completion_ids: Any, **_: Any
    ) -> list[float]:
        drawn.append(sum(map(len, completion_ids)))
        return scorer(prompts, completions, [rows[prompt] for prompt in prompts]).tolist()

    config = trl.GRPOConfig(
        **setup.trainer_settings(len(rows) * each, work.peer_parts),
        num_generations=each,
        max_completion_length=work.new,
        generation_kwargs={"min_new_tokens": work.new},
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
        samples = setup.ours(work.max_length).encode(work.group())
        model = trainer.model.eval()  # so that the loss is not shared out over micro-batches
        fixed = [sample.reply_ids for sample in samples], None, None
        with patch.object(trainer, "_generate_single_turn", return_value=fixed):
            inputs = trainer._generate_and_score_completions(examples[:1] * each)
        trainer.compute_loss(model, inputs).backward()
        whole = padded([s.prompt_ids + s.reply_ids for s in samples], 0, "right", setup.device)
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


def _sums() -> Work:
    rows = spread((row for row in orders() if row["split"] == "train"), 6)
    openings = ["", "It is $", "The total is $"]
    written = [f"{openings[i % 3]}{rows[0]['answer'] + i // 2}." for i in range(8)]
    return Work(rows, written, AnswerCheck(), new=16, max_length=256, micro_batch=24, peer_parts=12)


def ours(setup: Setup) -> Side:
    return replace(our_side(setup, _sums()), data="sums")


def peer(setup: Setup) -> Side:
    return peer_side(setup, _sums())
