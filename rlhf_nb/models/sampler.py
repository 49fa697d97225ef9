"""The one sampler, behind rollouts, evaluation, guided decoding and the playground."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from rlhf_nb.errors import InputError
from rlhf_nb.maths import draw, next_token_logprobs
from rlhf_nb.models.fast.decoder import start_decoding, start_generating
from rlhf_nb.models.fast.head import WithHead
from rlhf_nb.models.fast.layout import distinct
from rlhf_nb.models.fast.tree_decoder import PromptMemory
from rlhf_nb.models.samples import Sample, Sampling, TrunkStates
from rlhf_nb.models.value import Guide
from rlhf_nb.records import Row

# Called after each token with the batch's replies so far. Returning True stops generation.
Watcher = Callable[[list[str]], bool | None]


@torch.no_grad()
def sample_batch(
    model: WithHead,
    rows: Sequence[Row],
    prompts: Sequence[list[int]],
    uniforms: Float[Tensor, "batch time"],
    sampling: Sampling,
    guide: Guide | None,
    watch: Watcher | None,
    memory: PromptMemory | None,
) -> list[Sample]:
    """Draw one reply per row. A finished row leaves the batch, so it costs nothing more."""
    decoder = start_generating(model, prompts, sampling.max_new_tokens, memory)
    advisers = [start_decoding(net, prompts) for net in guide.models] if guide else []
    ids: list[list[int]] = [[] for _ in rows]
    logprobs, unguided = torch.zeros_like(uniforms), torch.zeros_like(uniforms)
    finished = [False] * len(rows)
    alive, end_ids = list(range(len(rows))), model.end_ids
    at_once = 8 if model.device.type == "cpu" else len(rows)  # rows of logits that fit its cache

    def shape(logits: Tensor) -> Tensor:
        return next_token_logprobs(
            logits, temperature=sampling.temperature, top_k=sampling.top_k, top_p=sampling.top_p
        )

    def text(index: int) -> str:
        reply = model.codec.reply_text(prompts[index], ids[index], end_ids)
        for stop in sampling.stop:
            reply = reply.partition(stop)[0]
        return reply.rstrip() if model.codec.continues and not sampling.trim else reply.strip()

    for t in range(sampling.max_new_tokens):
        kept, back = distinct(hidden := decoder.hidden)
        repeats = len(kept) < len(back)
        logits = model.logits(hidden[kept])[back] if repeats else model.logits(hidden)
        steered = guide.steer(logits, advisers) if guide else logits
        tokens = torch.empty(len(alive), dtype=torch.long, device=model.device)
        for start in range(0, len(alive), at_once):
            part, options = slice(start, start + at_once), shape(steered[start : start + at_once])
            if options[:, 0].isnan().any():  # after a softmax, one NaN fills its row
                raise InputError(
                    "The model's probabilities are not numbers. Set precision to float32 or, if "
                    "it was being trained, lower learning_rate."
                )
            tokens[part] = draw(options, uniforms[alive[part], t])
            drawn = tokens[part, None]
            logprobs[alive[part], t] = options.gather(1, drawn)[:, 0]
            if guide:
                unguided[alive[part], t] = shape(logits[part]).gather(1, drawn)[:, 0]
        for index, token in zip(alive, tokens.tolist(), strict=True):
            ids[index].append(token)
            so_far = model.codec.tokenizer.decode(ids[index][-32:]) if sampling.stop else ""
            finished[index] = token in end_ids or any(stop in so_far for stop in sampling.stop)
        going = [row for row, index in enumerate(alive) if not finished[index]]
        stopped = watch and watch([text(index) for index in range(len(rows))])
        if stopped or not going or t + 1 == sampling.max_new_tokens:
            break
        for each in (decoder, *advisers):
            if len(going) < len(alive):
                each.keep(torch.tensor(going))
            each.feed(tokens[going])
        alive = [alive[row] for row in going]

    depth = model.frozen_blocks or 0
    trunks = {
        i: TrunkStates(model.trunk_owner, depth, torch.cat(s)) for i, s in decoder.trunk.items()
    }
    return [
        Sample(
            row=row,
            reply=text(i),
            prompt_ids=prompts[i],
            reply_ids=ids[i],
            finished=finished[i],
            logprobs=logprobs[i, : len(ids[i])].tolist(),
            unguided_logprobs=unguided[i, : len(ids[i])].tolist() if guide else None,
            trunk=trunks.get(i),
        )
        for i, row in enumerate(rows)
    ]
