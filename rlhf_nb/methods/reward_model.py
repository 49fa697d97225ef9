"""Training a reward model on preference pairs, with TRL's `RewardTrainer`."""

import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import RewardConfig, RewardTrainer

from rlhf_nb.errors import InputError
from rlhf_nb.maths import bradley_terry_loss
from rlhf_nb.methods import Formula
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.records import Row
from rlhf_nb.runs import processes
from rlhf_nb.runs.training.stage import Stage


def encode_pairs(model: Classifier, rows: Sequence[Row]) -> list[Row]:
    """The ids of each pair, less those whose sides read the same, which teach nothing."""
    encoded = (model.encode(row["prompt"], [row["chosen"], row["rejected"]])[0] for row in rows)
    pairs = [{"chosen_ids": a, "rejected_ids": b} for a, b in encoded if a != b]
    if not pairs:
        raise InputError("No pair has two sides that differ within max_length.")
    return pairs


def train_reward_model(
    model: Classifier,
    pairs: Sequence[Row],
    stage: Stage,
    batch_size: int,
    *,
    loss: Formula = bradley_terry_loss,
) -> Stage:
    """TRL runs the loop. The stage gives it the batches, and keeps the history and checkpoints."""
    optimiser = stage.optimiser
    parts: list[tuple[float, float]] = []
    # TRL deals micro-batches out to the processes in turn, so it needs all of their rows.
    rows = [
        row
        for batch in stage.batches(pairs, batch_size)
        for part in processes.gather(batch)
        for row in part
    ]

    class Trainer(RewardTrainer):
        def compute_loss(self, net: Any, inputs: Any, *_: Any, **__: Any) -> Any:
            with model.autocast():
                logits = net(**inputs, use_cache=False).logits
            chosen, rejected = logits[:, 0].float().chunk(2)
            value = loss(chosen, rejected)
            optimiser.check(value, "loss")
            parts.append((value.item(), (chosen > rejected).float().mean().item()))
            return value

    class Record(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            optimiser.set_learning_rate()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            mean_loss, accuracy = torch.tensor(parts).mean(dim=0).tolist()
            stats = {"loss": mean_loss, "accuracy": accuracy}
            stats["learning_rate"] = optimiser.learning_rate
            parts.clear()
            optimiser.updates += 1
            record(stats)

    with stage.recording() as record, tempfile.TemporaryDirectory() as scratch:
        if rows:
            unchanging = torch.optim.lr_scheduler.LambdaLR(optimiser.adam, lambda _: 1.0)
            trainer = Trainer(
                model.model,
                _config(model, stage, batch_size, scratch),
                train_dataset=Dataset.from_list(rows),
                processing_class=model.codec.tokenizer,
                optimizers=(optimiser.adam, unchanging),
                callbacks=[Record()],
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
    model.eval()
    return stage


def _config(model: Classifier, stage: Stage, batch_size: int, folder: str) -> RewardConfig:
    """Settings that leave order, precision, logging and saving to us."""
    most = stage.optimiser.micro_batch_size or batch_size
    micro = max(n for n in range(1, most + 1) if batch_size % n == 0)
    config = RewardConfig(
        folder,
        max_steps=stage.steps - stage.step,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=batch_size // micro,
        train_sampling_strategy="sequential",
        max_grad_norm=stage.optimiser.max_grad_norm or 0.0,
        max_length=None,
        use_cpu=model.device.type == "cpu",
        bf16=False,
        fp16=model.dtype == torch.float16 and model.device.type == "cuda",
        activation_checkpointing=model.backbone.is_activation_checkpointing,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    config._n_gpu = min(config.n_gpu, 1)  # or one process would take a batch for each GPU
    return config
