"""A transformer with its tokenizer, and the one routine that reads its hidden states."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GradientCheckpointingLayer

from rlhf_nb.files import short_name
from rlhf_nb.models.fast import attention
from rlhf_nb.models.fast.layout import Pass, packed, padded
from rlhf_nb.models.fast.lean import make_lean
from rlhf_nb.models.samples import Samples, TrunkStates
from rlhf_nb.models.text import Codec

# Architectures on which each fast path is tested against the plain one. Others take the plain one.
_PACKS = {
    *("llama", "gpt_neox", "gpt2", "mistral", "phi", "phi3"),
    *("qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
}
_SPLITS = {*_PACKS, "bloom"}
_HALVED_UP_TO = 1e9  # weights. Their float16 copy adds half to the model's memory


class Network(nn.Module):
    """What language, value and reward models have in common.

    The model stays in evaluation mode even while it trains: with dropout on, the policy that is
    scored would not be the policy that was sampled.
    """

    role = "policy"
    copy: Mapping[str, Any] = {}  # how it was made from the frozen model at `source`

    def __init__(self, model: Any, codec: Codec, dtype: torch.dtype, source: str) -> None:
        super().__init__()
        self.model, self.codec, self.dtype, self.source = model.eval(), codec, dtype, source
        tuned = any(weight.requires_grad for weight in model.parameters())
        self.name = short_name(source) + ", tuned" * tuned  # what to call it on a page
        config, ours = model.config, type(self.transformer).__module__.startswith("transformers.")
        self.splits = config.model_type in _SPLITS and ours  # and not code from the Hub
        self.splits &= not getattr(config, "use_bidirectional_attention", False)
        if self.splits and config.model_type in _PACKS:
            attention.install(model)
        if lean := self.device.type == "cpu" and dtype == torch.float32:
            make_lean(model)
        self.halves = lean and sum(w.numel() for w in model.parameters()) <= _HALVED_UP_TO
        self.caches: bool | None = True if self.splits else None  # found out when it first decodes
        self.pass_tokens = 1280 if self.device.type == "cpu" else 2048
        self.trunk_owner = object()  # shared by the models whose lower blocks are the same
        self.frozen_blocks: int | None = None  # set where only the blocks above these train
        for module in model.modules():  # checkpointing acts only on a block marked as training
            if isinstance(module, GradientCheckpointingLayer):
                module.training = module.gradient_checkpointing

    def describe(self) -> dict[str, Any]:
        """What a run notes of a model that it saves, so as to open it again."""
        options: dict[str, Any] = {
            "max_length": self.codec.max_length,
            "templated": self.codec.templated,
        }
        options["quantise"] = getattr(self.model, "quantise", "none")
        return {"role": self.role, "start": self.source, "copy": self.copy, "loading": options}

    @property
    def transformer(self) -> Any:
        """The transformers model, inside any PEFT wrapper."""
        return self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model

    @property
    def packs(self) -> bool:
        return bool(self.model.config._attn_implementation == attention.NAME)

    @property
    def backbone(self) -> Any:
        """The model without its output head."""
        return self.transformer.base_model

    @property
    def text_model(self) -> Any:
        """The part of the backbone that holds the text's blocks, and no image or audio tower."""
        return self.backbone if self.splits else self.transformer.get_decoder()

    @property
    def blocks(self) -> nn.ModuleList:
        parts = self.backbone.children() if self.splits else self.text_model.modules()
        lists = [m for m in parts if isinstance(m, nn.ModuleList)]
        depth = getattr(self.model.config.get_text_config(), "num_hidden_layers", None)
        return next((blocks for blocks in lists if len(blocks) == depth), lists[0])

    @property
    def width(self) -> int:
        """Of the hidden states that `read` gives."""
        return int(self.transformer.get_output_embeddings().weight.shape[1])

    @property
    def probe(self) -> list[int]:
        """A short text, on which two ways of computing one thing are compared."""
        return self.codec.ids("One parcel came late, and two did not come at all.")[:10]

    def agree(self, ours: Tensor, theirs: Tensor) -> bool:
        """Whether they differ by no more than this model's rounding."""
        exact = self.dtype == torch.float32 and not getattr(self.transformer, "is_quantized", False)
        theirs = theirs.to(ours).float()
        real = theirs > -1e4  # some models rule tokens out
        error = (ours.float() - theirs)[real].abs().mean()
        return bool(error <= (1e-4 if exact else 0.15) * theirs[real].std())

    @property
    def device(self) -> torch.device:
        return torch.device(self.transformer.get_input_embeddings().weight.device)

    @property
    def rounds_by_batch(self) -> bool:
        """In 16 bits a result depends on its batch. So outside training, score texts one by one."""
        return self.dtype != torch.float32 and not torch.is_grad_enabled()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def forward_backbone(
        self, backbone: Any = None, **inputs: Any
    ) -> Float[Tensor, "batch token hidden"]:
        """What the output head reads. Some models scale or project it after their backbone."""
        inputs = {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
        inputs["use_cache"] = "cache" in inputs
        head = self.transformer.get_output_embeddings()
        with self.autocast():
            if self.splits or head is None:
                return (backbone or self.backbone)(**inputs).last_hidden_state
            with inputs_of(head) as seen, head.register_forward_pre_hook(_halt), suppress(_Halt):
                self.transformer(**inputs)
            return seen[0]

    def passes(self, sequences: Sequence[list[int]]) -> Iterator[Pass]:
        if self.packs:
            return packed(sequences, self.pass_tokens)
        return padded(sequences, self.pass_tokens * (1 if self.device.type == "cpu" else 2))

    def read(
        self,
        sequences: Sequence[list[int]],
        last: Sequence[int],
        trunks: Sequence[TrunkStates] = (),
    ) -> Float[Tensor, "batch time hidden"]:
        """The final hidden states of the `last[i]` tokens of each sequence, padded on the right.

        Given the `trunks` kept from sampling, only the blocks above them are run.
        """
        found: dict[int, Tensor] = {}
        for one in self.passes(sequences):
            top = None
            if trunks:
                shape = one.inputs["input_ids"].shape
                kept = trunks[0].states.new_zeros(shape.numel(), trunks[0].states.shape[-1])
                for index, path in one.paths.items():
                    kept[path] = trunks[index].states[: len(path)]
                top = self.above(trunks[0].depth, kept.view(*shape, -1))
            wanted = [path[-last[index] :] for index, path in one.paths.items()]
            picked = self.states_at(torch.tensor(sum(wanted, [])), one, top)
            found.update(zip(one.paths, picked.split([len(w) for w in wanted]), strict=True))
        states = pad_sequence([found[i] for i in range(len(sequences))], batch_first=True)
        return states.to(self.device)

    def states_at(self, where: Tensor, one: Pass, top: Any = None) -> Float[Tensor, "token hidden"]:
        """Run one pass, or only the `top` of it, for the final states of these of its tokens."""
        # No token attends to what the last block's MLP gives, so it can skip those not read.
        skips = self.packs and not self.blocks[-1].training  # a checkpointed block runs twice
        with _only_at(self.blocks[-1].mlp, where.unique()) if skips else nullcontext():
            hidden = self.forward_backbone(top, **one.inputs).flatten(0, 1)
        return hidden.index_select(0, where.to(hidden.device))

    def hidden(
        self, samples: Samples, *, after_last: bool = False
    ) -> Float[Tensor, "batch time hidden"]:
        """The state before each reply token and, with `after_last`, the one after the last."""
        replies = [s.reply_ids if after_last else s.reply_ids[:-1] for s in samples]
        if self.model.config.is_encoder_decoder:
            return self.read_seq2seq([s.prompt_ids for s in samples], replies)
        trunks = [s.trunk for s in samples if s.trunk and self._shares(s.trunk)]
        whole = len(trunks) == len(samples) and len({trunk.depth for trunk in trunks}) == 1
        return self.read(
            [s.prompt_ids + reply for s, reply in zip(samples, replies, strict=True)],
            [len(reply) + 1 for reply in replies],
            trunks if whole and not after_last else (),
        )

    @torch.no_grad()
    def with_trunks(self, samples: Samples, depth: int) -> Samples:
        """Written replies with what the first `depth` blocks give, as sampled ones have it."""
        if not (self.splits and 0 < depth < len(self.blocks)):
            return samples
        found, tap = list(samples), self.blocks[depth]
        for one in self.passes([s.prompt_ids + s.reply_ids[:-1] for s in samples]):
            with inputs_of(tap) as seen, tap.register_forward_pre_hook(_halt), suppress(_Halt):
                self.forward_backbone(**one.inputs)
            for index, path in one.paths.items():
                trunk = TrunkStates(self.trunk_owner, depth, seen[0].flatten(0, 1)[path])
                found[index] = replace(found[index], trunk=trunk)
        return Samples(found, samples.device)

    def read_seq2seq(
        self, prompts: Sequence[list[int]], replies: Sequence[list[int]]
    ) -> Float[Tensor, "batch time hidden"]:
        """What an encoder-decoder feeds its output head, before each reply token and after all."""
        config, pad = self.model.config, Samples([], self.device).pad
        prompts = [[*ids, self.codec.tokenizer.eos_token_id] for ids in prompts]
        replies = [[config.decoder_start_token_id, *ids] for ids in replies]
        with inputs_of(self.transformer.get_output_embeddings()) as seen, self.autocast():
            self.transformer(
                input_ids=pad(prompts, torch.long),
                attention_mask=pad([[1] * len(ids) for ids in prompts], torch.long),
                decoder_input_ids=pad(replies, torch.long),
                use_cache=False,
            )
        return seen[0]

    def _shares(self, trunk: TrunkStates) -> bool:
        frozen = self.frozen_blocks
        return trunk.owner is self.trunk_owner and (frozen is None or trunk.depth <= frozen)

    def above(self, depth: int, states: Tensor) -> Any:
        """The backbone with its first `depth` blocks replaced by the `states` that they gave."""
        top = copy.copy(self.backbone)
        vars(top).pop("forward", None)  # across GPUs, Accelerate binds it to the whole backbone
        top._modules = dict(top._modules)
        name = next(name for name, module in top._modules.items() if module is self.blocks)
        given = _Given((states,) if self.model.config.model_type == "bloom" else states)
        top._modules[name] = nn.ModuleList([given] * depth + list(self.blocks[depth:]))
        return top


class _Given(nn.Module):
    """Stands in for a block whose output is known."""

    def __init__(self, output: Any) -> None:
        super().__init__()
        self.output = output

    def forward(self, *_: Any, **__: Any) -> Any:
        return self.output


class _Halt(Exception):
    """Ends a forward pass whose rest is not needed."""


def _halt(*_: object) -> None:
    raise _Halt


@contextmanager
def _only_at(module: Any, positions: Tensor) -> Iterator[None]:
    """Let a token-by-token module compute these positions of a packed row, and give 0 elsewhere."""

    def widen(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        whole = output.new_zeros(seen.pop().shape)
        return whole.index_copy_(1, positions.to(output.device), output)

    with (
        inputs_of(module) as seen,
        module.register_forward_pre_hook(lambda _, args: args[0][:, positions]),
        module.register_forward_hook(widen),
    ):
        yield


@contextmanager
def inputs_of(module: nn.Module | None) -> Iterator[list[Tensor]]:
    """Collect the first argument of each call to `module`."""
    seen: list[Tensor] = []
    if module is None:
        yield seen
        return
    with module.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        yield seen
