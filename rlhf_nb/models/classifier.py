"""A reward model: a transformer with one output, read at the last real token."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from jaxtyping import Float
from peft import load_peft_weights
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from rlhf_nb.errors import InputError
from rlhf_nb.files import read_json, write_json
from rlhf_nb.models.adapters import add_lora, share_weights
from rlhf_nb.models.loading import (
    Loading,
    adapter_base,
    load_transformer,
    locate,
    save_transformer,
    unreadable,
)
from rlhf_nb.models.network import Network
from rlhf_nb.models.samples import Samples
from rlhf_nb.records import turns

_DEFAULT_TEMPLATE = "{prompt} {reply}"
_HEAD = r"(score|classifier|classifier\.out_proj)\.weight"


class Classifier(Network):
    """`template` builds the text from `{prompt}`, `{reply}` and `{eos}`, or is `chat`."""

    def __init__(self, *parts: Any, template: str) -> None:
        super().__init__(*parts)
        if template != "chat" and "{reply}" not in template:
            raise InputError(
                f"reward_template must be chat or hold {{reply}}, unlike {template!r}."
            )
        self.template = template
        # The model's own pad id comes first: it decides which token was read in training.
        config, tokenizer = self.model.config, self.codec.tokenizer
        if getattr(config, "pad_token_id", None) in range(len(tokenizer)):
            tokenizer.pad_token_id = config.pad_token_id
        config.pad_token_id = tokenizer.pad_token_id

    @classmethod
    def load(
        cls, name: str | Path, loading: Loading | None = None, template: str | None = None
    ) -> Self:
        """A trained reward model. Anything whose head would be random is refused."""
        loading = loading or Loading()
        folder = locate(str(name), loading)
        with unreadable(name):
            adapter = load_peft_weights(str(folder), "cpu") if adapter_base(folder) else {}
        heads = [len(w) for key, w in adapter.items() if re.search(_HEAD, key)]
        if adapter and heads != [1]:
            raise InputError(f"{name} is no reward model: this adapter has no one-output head.")
        config = {"num_labels": 1} if adapter else {}
        parts = load_transformer(str(name), loading, AutoModelForSequenceClassification, **config)
        random = [w for w in parts[0].missing_weights if f"base_model.model.{w}" not in adapter]
        if random:
            raise InputError(
                f"{name} is no reward model: it has no trained head ({random[0]}), so its scores "
                "would be random. Give it to the relabel lesson as `model` to train one."
            )
        if (labels := parts[0].config.num_labels) != 1:
            raise InputError(f"{name} is no reward model: it has {labels} labels, not one output.")
        saved = read_json(folder / "reward_model.json").get("template", _DEFAULT_TEMPLATE)
        return cls(*parts, template=template or saved)

    @classmethod
    def untrained(
        cls,
        name: str,
        loading: Loading,
        template: str | None = None,
        *,
        rank: int = 0,
        alpha: float = 16,
        targets: Sequence[str] = ("all-linear",),
        seed: int = 0,
    ) -> Self:
        """A pretrained model under a new head that scores everything 0.

        Rank 0 trains every weight but the embeddings.
        """
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model, *rest = load_transformer(
                name, loading, AutoModelForSequenceClassification, num_labels=1
            )
        last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
        for weight in last.parameters():
            nn.init.zeros_(weight)
        if rank:
            model = add_lora(model, rank, alpha, targets, seed, task="SEQ_CLS")
            for weight in (w for w in model.parameters() if w.requires_grad):
                weight.data = weight.data.float()
        else:
            model = share_weights(model, own=[model])
            model.get_input_embeddings().requires_grad_(False)
        return cls(model, *rest, template=template or _DEFAULT_TEMPLATE)

    def save(self, folder: Path) -> None:
        save_transformer(self.model, self.codec, self.source, folder)
        write_json(folder / "reward_model.json", {"format": 1, "template": self.template})

    def encode(self, prompt: str, replies: Sequence[str]) -> tuple[list[list[int]], bool]:
        """The ids for each reply to one prompt, and whether anything was cut.

        The prompt's start goes first, by the same amount for every reply, down to a quarter of
        `max_length`. Only then do the replies lose their ends.
        """
        tokenizer, limit = self.codec.tokenizer, self.codec.max_length
        texts = [self._text(prompt, reply) for reply in replies]
        special = self.template != "chat"
        found = tokenizer(
            [text for text, _ in texts],
            add_special_tokens=special,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
            verbose=False,
        )
        excess = max(map(len, found["input_ids"])) - limit
        if excess <= 0:
            return [ids or [tokenizer.eos_token_id] for ids in found["input_ids"]], False
        added = found["special_tokens_mask"][0]
        front = added.index(0) if special and 0 in added else len(self.codec.start)
        back = added[::-1].index(0) if special and 0 in added else 0
        in_prompt = min(
            sum(0 < end <= start for _, end in offsets)
            for offsets, (_, start) in zip(found["offset_mapping"], texts, strict=True)
        )
        cut = max(0, min(excess, in_prompt - limit // 4))
        kept = [ids[:front] + ids[front + cut :] for ids in found["input_ids"]]
        return [
            ids if len(ids) <= limit else ids[: limit - back] + ids[len(ids) - back :]
            for ids in kept
        ], True

    def _text(self, prompt: str, reply: str) -> tuple[str, int]:
        """The text that the model reads, and where the reply starts in it."""
        tokenizer = self.codec.tokenizer
        if self.template == "chat":
            messages = [*turns(prompt), {"role": "assistant", "content": reply}]
            text = tokenizer.apply_chat_template(messages, tokenize=False)
            return text, len(self.codec.render(prompt))
        slots = {"prompt": prompt, "eos": tokenizer.eos_token or ""}
        before, after = (
            re.sub(r"\{(prompt|eos)\}", lambda m: slots[m[1]], part)
            for part in self.template.split("{reply}", 1)
        )
        return before + reply + after, len(before)

    def score_ids(self, sequences: Sequence[list[int]]) -> Float[Tensor, " batch"]:
        """Equal sequences get exactly equal scores."""
        distinct = {ids: i for i, ids in enumerate(dict.fromkeys(map(tuple, sequences)))}
        unique = [list(ids) for ids in distinct]
        if head := getattr(self.transformer, "score", None):
            hidden = self.read([self._unpadded(ids) for ids in unique], [1] * len(unique))[:, 0]
            with self.autocast():
                scores = head(hidden)
        else:  # encoders pool in their own ways
            scores = torch.cat([self._pooled(unique[i : i + 8]) for i in range(0, len(unique), 8)])
        return scores[:, 0].float().to(self.device)[[distinct[tuple(ids)] for ids in sequences]]

    def _unpadded(self, ids: list[int]) -> list[int]:
        """Transformers, and so training, skips a final EOS that doubles as the pad token."""
        while len(ids) > 1 and ids[-1] == self.model.config.pad_token_id:
            ids = ids[:-1]
        return ids

    def _pooled(self, batch: list[list[int]]) -> Tensor:
        pad = Samples([], self.device).pad
        mask = pad([[1] * len(ids) for ids in batch], torch.long)
        with self.autocast():
            return self.model(input_ids=pad(batch, torch.long), attention_mask=mask).logits
