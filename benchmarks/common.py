"""What the cases share: models, data, and weights that are equal on both sides."""

import random
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from peft import LoraConfig
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rlhf_nb.models.download import fetch
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.loading import Loading
from rlhf_nb.models.text import Codec
from rlhf_nb.records import Row, read_jsonl, read_rows
from rlhf_nb.training.optimiser import Optimiser

ROOT = Path(__file__).resolve().parents[1]
PUBLIC = ROOT.parent / "shared" / "data"
DESK = ROOT / "data" / "support_desk.jsonl"
HH = PUBLIC / "preference" / "hh_helpful_base_test.jsonl"


def now() -> float:
    """The time, once a GPU has done what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Side:
    """A loaded model and its work. Only `run` is timed, and it returns its count of real tokens."""

    check: Callable[[], dict[str, Tensor]]  # numbers from fixed tokens, to equal the other side's
    run: Callable[[], int]
    tool: str = "rlhf_nb"
    data: str = DESK.name
    slack: float = 0.0  # the share by which the token counts may differ, where chance sets them
    clock: Callable[[], float] = now
    tenfold: Callable[[], int] | None = None  # `run` on ten times the rows
    counted: bool = True  # whether to count its operations, which is too slow on long replies


@dataclass
class Setup:
    tiny: bool
    scratch: Path  # ours loads first, and may leave a model here for the peer
    batch: int = 0  # the number after the colon in a case's name
    device: str = "cpu"
    full_size: str = "HuggingFaceTB/SmolLM2-135M"
    tiny_size: str = "tiny:llama"
    template: str = "plain"

    @property
    def model(self) -> str:
        return self.tiny_size if self.tiny else self.full_size

    def chat(self) -> "Setup":
        return replace(self, full_size="HuggingFaceTB/SmolLM2-135M-Instruct", template="chatml")

    def ours(self, max_length: int, kind: type[LanguageModel] = LanguageModel) -> LanguageModel:
        loading = Loading("float32", template=self.template, max_length=max_length)
        return kind.load(self.model, loading)

    def plain(self, auto: Any = hf.AutoModelForCausalLM, **config: Any) -> Any:
        """The same model, as transformers loads it."""
        hf.logging.set_verbosity_error()
        hf.logging.disable_progress_bar()
        model = auto.from_pretrained(fetch(self.model), dtype=torch.float32, **config)
        return model.to(self.device)

    def micro_batch(self, on_cpu: int) -> int | None:
        """Ours. On a GPU, each side reads a whole batch at once."""
        return on_cpu if self.device == "cpu" else None

    def codec(self, max_length: int) -> Codec:
        """For giving a peer the ids that ours makes for itself."""
        return Codec(hf.AutoTokenizer.from_pretrained(fetch(self.model)), self.template, max_length)

    def trainer_settings(self, batch_size: int, parts: int = 1) -> dict[str, Any]:
        """TRL defaults to bfloat16 and to recomputing activations, which would slow it here.

        A step reads `batch_size` rows, on a CPU in `parts` micro-batches.
        """
        parts = parts if self.device == "cpu" else 1
        return {
            "output_dir": str(self.scratch / "trainer"),
            "per_device_train_batch_size": batch_size // parts,
            "gradient_accumulation_steps": parts,
            "learning_rate": 1e-5,
            "lr_scheduler_type": "constant",
            "optim": "adamw_torch_fused",
            "use_cpu": self.device == "cpu",
            "bf16": False,
            "gradient_checkpointing": False,  # the name that both versions of TRL obey
            "dataloader_pin_memory": False,
            "save_strategy": "no",
            "logging_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }


class Endless(LanguageModel):
    """Never ends a reply early, so that both sides draw the same number of tokens."""

    @property
    def end_ids(self) -> set[int]:
        return set()


class DryRun(Optimiser):
    """Lets a check run a method's own loop. It changes no weight, and notes the gradient."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, 0.0)

    def step(self) -> None:
        self.norms = gradient_norms(self.model)


class StepClock(hf.TrainerCallback):
    """Runs only within a trainer's steps, which leaves out what `train` sets up."""

    seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds += now() - self.began

    @classmethod
    def of(cls, trainer: Any) -> Callable[[], float]:
        clock = cls()
        trainer.remove_callback(hf.PrinterCallback)
        trainer.add_callback(clock)
        return lambda: clock.seconds


def lora(rank: int, alpha: int) -> Any:
    return LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")


def noise(name: str, shape: Iterable[int]) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(tuple(shape), generator=generator)


@torch.no_grad()
def as_if_trained(model: nn.Module) -> Tensor:
    """Move the trainable weights by amounts that their names fix, and count them.

    A fresh policy equals its reference, so a check would not notice if the two were confused.
    """
    weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
    for name, weight in weights.items():
        start = 0 if ".lora_" in name else weight
        weight.copy_(start + 0.01 * noise(name, weight.shape).to(weight.device))
    return torch.tensor(sum(weight.numel() for weight in weights.values()))


def gradient_norms(model: nn.Module) -> Tensor:
    """One for each weight that has a gradient, which is then cleared."""
    norms = torch.stack([w.grad.norm() for w in model.parameters() if w.grad is not None])
    model.zero_grad()
    return norms


def padded(sequences: list[list[int]], pad: int, side: str, device: str) -> dict[str, Tensor]:
    ids = [torch.tensor(sequence) for sequence in sequences]
    ones = [torch.ones_like(row) for row in ids]
    return {
        "input_ids": pad_sequence(ids, True, pad, side).to(device),
        "attention_mask": pad_sequence(ones, True, 0, side).to(device),
    }


def desk() -> list[Row]:
    """The course's own rows, in a fixed order that mixes their situations."""
    rows = list(read_jsonl(DESK))
    return random.Random(0).sample(rows, len(rows))


def desk_pairs() -> list[Row]:
    return [{"prompt": r["message"], "chosen": r["warm"], "rejected": r["curt"]} for r in desk()]


def all_pairs() -> list[Row]:
    return list(read_rows(HH, "pairs")) if HH.is_file() else desk_pairs()


def source(public: Path) -> str:
    """The name of the file that a case reads: this one, or else the desk."""
    return (public if public.is_file() else DESK).name


def long_texts(count: int) -> list[str]:
    """Unrelated texts of some hundred tokens, for `max_length` to cut to an exact size."""
    messages = [row["message"] for row in desk()]
    return [" ".join(messages[12 * i : 12 * i + 12]) for i in range(count)]


def spread(rows: Iterable[Row], count: int) -> list[Row]:
    """Rows at even quantiles of length, shuffled, so that a few stand for the whole file."""
    texts = ("prompt", "reply", "chosen", "rejected")
    ordered = sorted(rows, key=lambda row: sum(len(row.get(key, "")) for key in texts))
    picked = [ordered[int((i + 0.5) * len(ordered) / count)] for i in range(count)]
    return random.Random(0).sample(picked, count)
