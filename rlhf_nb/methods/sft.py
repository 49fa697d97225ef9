"""Supervised fine-tuning, which trains the evaluator and every warm start."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from rlhf_nb.maths import masked_logprobs, sft_loss
from rlhf_nb.methods import Formula, Optimiser, Stats
from rlhf_nb.models import LanguageModel, Sample, Samples
from rlhf_nb.records import Row


def sft(
    model: LanguageModel,
    batches: Iterable[list[Row]],
    optimiser: Optimiser,
    *,
    loss_on: str = "answer",
    logprobs: Formula = masked_logprobs,
    loss: Formula = sft_loss,
) -> Iterator[Stats]:
    """One update per batch of rows, each with a `prompt` and a `reply`."""

    def loss_of(samples: Samples) -> Tensor:
        return loss(model.logprobs(samples, pick=logprobs), samples.mask)

    for rows in batches:
        samples = _all_tokens(model.encode(rows)) if loss_on == "all" else model.encode(rows)
        yield optimiser.update(samples, loss_of, samples.mask)


def _all_tokens(batch: Samples) -> Samples:
    """Count everything after the first token as the reply."""
    moved = [
        replace(s, prompt_ids=s.prompt_ids[:1], reply_ids=s.prompt_ids[1:] + s.reply_ids)
        for s in batch
    ]
    return Samples(moved, batch.device)


def probe_memory(model: LanguageModel, rows: int) -> None:
    """Run the largest possible batch backwards, so that too little memory shows at once.

    No weight and no gradient is left changed.
    """
    length, vocab = model.codec.max_length, len(model.codec.tokenizer)
    # Different first tokens, or the rows would share their computation.
    batch = Samples(
        [Sample({}, "", [i % vocab], [0] * (length - 1)) for i in range(rows)], model.device
    )
    model.logprobs(batch).sum().backward()
    model.zero_grad()
