"""Guided decoding, against valuing all candidates in one uncached batch."""

import torch
import transformers as hf
from torch import Tensor

from benchmarks.common import Endless, Setup, Side, long_texts, noise
from rlhf_nb.models.fast.decoder import start_decoding
from rlhf_nb.models.loading import Loading
from rlhf_nb.models.samples import Sampling
from rlhf_nb.models.value import Guide, ValueModel

K, PROMPT, NEW, STRENGTH, TEMPERATURE = 20, 57, 16, 2.0, 0.7
CHECKED = (4, 5)  # the check steers after this many of the prompt's tokens


def _head(width: int) -> Tensor:
    return noise("head", (1, width)) / width**0.5


def ours(setup: Setup) -> Side:
    base = setup.ours(PROMPT + NEW, Endless)
    ValueModel.from_language_model(base, rank=0).save(setup.scratch / "value")
    critic = ValueModel.load(setup.scratch / "value", Loading("float32"))
    critic.head.weight.copy_(_head(critic.head.in_features))
    guide, prompts = Guide([critic], [STRENGTH], K), long_texts(1)

    @torch.no_grad()
    def check() -> dict[str, Tensor]:
        ids = base.codec.encode_prompt(prompts[0], NEW)
        decoders = [start_decoding(net, [ids[: CHECKED[0]]]) for net in (base, critic)]
        steered = []
        for length in CHECKED:
            steered.append(guide.steer(base.logits(decoders[0].hidden), decoders[1:]))
            for decoder in decoders:
                decoder.feed(torch.tensor([ids[length]]))
        return {"guided logits": torch.cat(steered)}

    def run() -> int:
        samples = base.sample(prompts, Sampling(NEW, TEMPERATURE), guide=guide)
        return sum(len(sample.prompt_ids + sample.reply_ids) for sample in samples)

    return Side(check, run)


def peer(setup: Setup) -> Side:
    codec, base, critic = setup.codec(PROMPT + NEW), setup.plain(), setup.plain(hf.AutoModel)
    head = _head(critic.config.hidden_size)[0].to(setup.device)
    prompt = torch.tensor([codec.encode_prompt(long_texts(1)[0], NEW)], device=setup.device)

    def steer(ids: Tensor, logits: Tensor) -> Tensor:
        candidates = logits.topk(K).indices
        options = torch.cat([ids.repeat_interleave(K, dim=0), candidates.view(-1, 1)], dim=1)
        values = (critic(options, use_cache=False).last_hidden_state[:, -1] @ head).view(-1, K)
        return logits.scatter_add(1, candidates, STRENGTH * (values - values.mean(1, keepdim=True)))

    @torch.no_grad()
    def check() -> dict[str, Tensor]:
        starts = [prompt[:, :length] for length in CHECKED]
        return {"guided logits": torch.cat([steer(ids, base(ids).logits[:, -1]) for ids in starts])}

    def run() -> int:
        ids = base.generate(  # the base model keeps its cache
            prompt,
            attention_mask=torch.ones_like(prompt),
            logits_processor=hf.LogitsProcessorList([steer]),
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=0,
            min_new_tokens=NEW,
            max_new_tokens=NEW,
            pad_token_id=codec.tokenizer.pad_token_id,
        )
        return int(ids.numel())

    return Side(check, run, "one uncached batch")
