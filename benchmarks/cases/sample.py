"""Sampling replies that end at different times, against transformers' `generate`."""

import torch
import transformers as hf
from torch import Tensor

from benchmarks.common import Setup, Side, desk, padded
from rlhf_nb.models.fast.decoder import start_decoding
from rlhf_nb.models.samples import Sampling

PROMPTS, EACH, NEW, TEMPERATURE, MAX_LENGTH = 16, 4, 32, 0.7, 256
FIXED = [100, 101]  # the tokens that the check feeds


def _prompts() -> list[str]:
    """A customer's message after none, one or two earlier exchanges."""
    rows, prompts = iter(desk()), []
    for i in range(PROMPTS):
        *earlier, last = (next(rows) for _ in range(1 + i % 3))
        past = "".join(f"Customer: {row['message']}\nAgent: {row['warm']}\n" for row in earlier)
        prompts.append(f"{past}Customer: {last['message']}\nAgent:")
    return prompts


def ours(setup: Setup) -> Side:
    model, prompts = setup.ours(MAX_LENGTH), _prompts()

    @torch.no_grad()
    def check() -> dict[str, Tensor]:
        short, long = (model.codec.encode_prompt(prompt, NEW) for prompt in prompts[:2])
        decoder = start_decoding(model, [short, short, long])
        decoder.feed(torch.tensor([0, FIXED[0], FIXED[0]]))
        decoder.keep(torch.tensor([1, 2]))
        decoder.feed(torch.tensor([FIXED[1]] * 2))
        return {"log-probabilities": model.logits(decoder.hidden).log_softmax(-1)}

    def run() -> int:
        return int(model.sample(prompts, Sampling(NEW, TEMPERATURE, stop=("\n",)), EACH).mask.sum())

    return Side(check, run, slack=0.25)


def peer(setup: Setup) -> Side:
    model, codec = setup.plain(), setup.codec(MAX_LENGTH)
    prompts = [codec.encode_prompt(prompt, NEW) for prompt in _prompts()]
    pad = codec.tokenizer.pad_token_id
    # The same rule as a stop string, in the form that costs `generate` least.
    pieces = codec.pieces(range(len(codec.tokenizer)))
    ends = [codec.tokenizer.eos_token_id, *(i for i, piece in enumerate(pieces) if "\n" in piece)]

    def check() -> dict[str, Tensor]:
        output = model.generate(
            **padded([prompt + FIXED for prompt in prompts[:2]], pad, "left", setup.device),
            max_new_tokens=1,
            pad_token_id=pad,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return {"log-probabilities": output.logits[0].log_softmax(-1)}

    def run() -> int:
        inputs = padded(prompts, pad, "left", setup.device)
        replies = model.generate(
            **inputs,
            num_return_sequences=EACH,
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=0,
            max_new_tokens=NEW,
            eos_token_id=ends,
            pad_token_id=pad,
        )[:, inputs["input_ids"].shape[1] :]
        ended = torch.isin(replies, replies.new_tensor(ends)).long()
        return int((ended.cumsum(dim=1) == ended).sum())  # up to the first end, and with it

    return Side(check, run, f"generate, transformers {hf.__version__}")
