"""A step of supervised fine-tuning with LoRA, against TRL's `SFTTrainer`."""

from torch import Tensor, nn

from benchmarks.common import (
    PUBLIC,
    Setup,
    Side,
    StepClock,
    as_if_trained,
    desk,
    gradient_norms,
    lora,
    source,
    spread,
)
from rlhf_nb.maths import sft_loss
from rlhf_nb.methods.sft import sft
from rlhf_nb.records import Row, read_rows
from rlhf_nb.training.optimiser import Optimiser

ROWS, RANK, ALPHA, MAX_LENGTH = 8, 16, 32, 256
DOLLY = PUBLIC / "instruction" / "dolly_2983.json"


def _rows() -> list[Row]:
    """Shortest first: the check takes two."""
    own = ({"prompt": row["message"], "reply": row["warm"]} for row in desk())
    rows = spread(read_rows(DOLLY, "replies") if DOLLY.is_file() else own, ROWS)
    return sorted(rows, key=lambda row: len(row["prompt"] + row["reply"]))


def _checked(model: nn.Module, loss: Tensor, trainable: Tensor) -> dict[str, Tensor]:
    loss.backward()
    return {"loss": loss, "gradient norms": gradient_norms(model), "trainable": trainable}


def ours(setup: Setup) -> Side:
    model, rows = setup.ours(MAX_LENGTH).with_lora(RANK, ALPHA), _rows()
    trainable = as_if_trained(model.model)
    optimiser = Optimiser(model, 1e-5, max_grad_norm=1.0)
    tokens = sum(len(sample.prompt_ids + sample.reply_ids) for sample in model.encode(rows))

    def check() -> dict[str, Tensor]:
        batch = model.encode(rows[:2])
        return _checked(model, sft_loss(model.logprobs(batch), batch.mask), trainable)

    def run() -> int:
        next(sft(model, [rows], optimiser))
        return tokens

    return Side(check, run, data=source(DOLLY))


def peer(setup: Setup) -> Side:
    import trl
    from datasets import Dataset

    examples = [
        {
            "input_ids": s.prompt_ids + s.reply_ids,
            "labels": [-100] * len(s.prompt_ids) + s.reply_ids,
        }
        for s in setup.ours(MAX_LENGTH).encode(_rows())
    ]
    settings = setup.trainer_settings(ROWS, parts=ROWS)  # a row at a time needs no padding
    trainer = trl.SFTTrainer(
        setup.plain(),
        trl.SFTConfig(**settings, max_length=MAX_LENGTH, max_steps=1),
        train_dataset=Dataset.from_list(examples),
        processing_class=setup.codec(MAX_LENGTH).tokenizer,
        peft_config=lora(RANK, ALPHA),
    )
    trainable = as_if_trained(trainer.model)

    def check() -> dict[str, Tensor]:
        batch = trainer.data_collator([trainer.train_dataset[i] for i in range(2)])
        inputs = trainer._prepare_inputs(batch)
        return _checked(trainer.model, trainer.compute_loss(trainer.model, inputs), trainable)

    def run() -> int:
        before = trainer._total_train_tokens
        trainer.train()
        return int(trainer._total_train_tokens - before)

    return Side(check, run, f"SFTTrainer, TRL {trl.__version__}", clock=StepClock.of(trainer))
