"""A step of offline DPO with LoRA and the reference's pass, against TRL's `DPOTrainer`."""

from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.common import (
    HH,
    DryRun,
    Setup,
    Side,
    StepClock,
    all_pairs,
    as_if_trained,
    gradient_norms,
    lora,
    source,
    spread,
)
from rlhf_nb.maths import sequence_logprobs
from rlhf_nb.methods.batches import sides_of
from rlhf_nb.methods.dpo import dpo, with_reference
from rlhf_nb.records import Row
from rlhf_nb.training.optimiser import Optimiser

PAIRS, RANK, ALPHA, BETA, MAX_LENGTH = 8, 16, 16, 0.1, 256
CHECKED = 2  # pairs


def _rows() -> list[Row]:
    """Shortest first, for the check."""
    sides = ("prompt", "chosen", "rejected")
    rows = [{side: row[side] for side in sides} for row in spread(all_pairs(), PAIRS)]
    return sorted(rows, key=lambda row: sum(map(len, row.values())))


def _per_token(totals: Tensor, mask: Tensor) -> Tensor:
    """Rounding adds up along a reply, and the check's tolerance is meant for one token."""
    return totals.cpu() * len(mask) / mask.sum().cpu()


def ours(setup: Setup) -> Side:
    reference, rows = replace(setup, template="dialogue").ours(MAX_LENGTH), _rows()
    policy = reference.with_lora(RANK, ALPHA)
    trainable = as_if_trained(policy.model)
    optimiser = Optimiser(policy, 1e-5, max_grad_norm=1.0, micro_batch_size=setup.micro_batch(4))

    def check() -> dict[str, Tensor]:
        both, dry = reference.encode_pairs(rows[:CHECKED]), DryRun(policy)
        pairs = with_reference(reference, both)
        stats = next(dpo(policy, [pairs], dry, beta=BETA))
        now = sequence_logprobs(policy.logprobs(both), both.mask).view(2, -1).mean(dim=1)
        return {
            "policy": _per_token(now, both.mask),
            "reference": _per_token(sides_of(pairs, policy.device)[1], both.mask),
            "loss": torch.tensor(stats["loss"]),
            "gradient norms": dry.norms,
            "trainable": trainable,
        }

    def run() -> int:
        both = reference.encode_pairs(rows)
        next(dpo(policy, [with_reference(reference, both)], optimiser, beta=BETA))
        return sum(len(sample.prompt_ids + sample.reply_ids) for sample in both)

    return Side(check, run, data=source(HH))


def peer(setup: Setup) -> Side:
    import trl
    from datasets import Dataset

    rows, encoder = _rows(), replace(setup, template="dialogue").ours(MAX_LENGTH)
    examples = [
        {"prompt_ids": a.prompt_ids, "chosen_ids": a.reply_ids, "rejected_ids": b.reply_ids}
        for a, b in (encoder.encode_pairs([row]) for row in rows)
    ]
    config = trl.DPOConfig(
        **setup.trainer_settings(PAIRS, parts=PAIRS),  # a pair at a time needs the least padding
        beta=BETA,
        max_length=None,
        max_steps=1,
    )
    trainer = trl.DPOTrainer(
        setup.plain(),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=encoder.codec.tokenizer,
        peft_config=lora(RANK, ALPHA),
    )
    trainer.train_dataset = Dataset.from_list(examples)  # it accepts only texts, but reads ids
    trainable = as_if_trained(trainer.model)

    def check() -> dict[str, Tensor]:
        inputs = trainer._prepare_inputs(trainer.data_collator(examples[:CHECKED]))
        loss = trainer.compute_loss(trainer.model.train(), inputs)
        loss.backward()
        logged, mask = trainer._metrics["train"], inputs["completion_mask"]
        now = torch.tensor(logged["logps/chosen"] + logged["logps/rejected"])
        before = torch.cat(trainer.compute_ref_log_probs(trainer.model, inputs))
        return {
            "policy": _per_token(now, mask),
            "reference": _per_token(before, mask),
            "loss": loss,
            "gradient norms": gradient_norms(trainer.model),
            "trainable": trainable,
        }

    def run() -> int:
        before = trainer._total_train_tokens
        trainer.train()
        return int(trainer._total_train_tokens - before)

    return Side(check, run, f"DPOTrainer, TRL {trl.__version__}", clock=StepClock.of(trainer))
