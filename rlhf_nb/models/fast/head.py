"""A language model's output head, from hidden states to logits, with its fast paths."""

from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from rlhf_nb.errors import InputError, explained
from rlhf_nb.models.fast.layout import distinct
from rlhf_nb.models.fast.products import halved, joined
from rlhf_nb.models.network import Network


def _product(table: Float[Tensor, "token vocab"], weight: Tensor) -> Float[Tensor, "token hidden"]:
    """`table @ weight`, without columns that together hold less than float32 can add to 1."""
    if table.is_cpu:
        largest, columns = torch.maximum(table.amax(dim=0), -table.amin(dim=0)).sort()
        columns = columns[~(largest.cumsum(0) < 2**-24)]
        if len(columns) < len(weight) / 2:
            table, weight = table[:, columns], weight[columns]
    return (table.to(weight) @ weight).to(table)


class WithHead(Network):
    """All that the sampler and the guide need of a language model."""

    @property
    def end_ids(self) -> set[int]:
        """Never a token of plain text, though an export lists those of its stop strings."""
        more, tokenizer = self.transformer.generation_config.eos_token_id, self.codec.tokenizer
        added = tokenizer.added_tokens_decoder.keys() & (more if isinstance(more, list) else [more])
        return {tokenizer.eos_token_id, self.codec.end_id, *added}

    @property
    def _cap(self) -> float | None:
        return getattr(self.model.config.get_text_config(), "final_logit_softcapping", None)

    @property
    def _plain_head(self) -> bool:
        """Whether the logits are just a frozen matrix times the hidden state."""
        head = self.transformer.get_output_embeddings()
        if not self.splits or self._cap or type(head) is not nn.Linear:
            return False
        return not (head.weight.requires_grad or head.weight.is_meta)  # meta: offloaded from a GPU

    @cached_property
    @torch.no_grad()
    def _head_is_all(self) -> bool:
        """Some architectures scale or mask their logits. Large states show if this one does."""
        if self.splits or self.model.config.is_encoder_decoder:
            return True
        states = 100 * self.read([self.probe], [1])[0]
        return torch.allclose(self._by_head(states), self._by_whole_model(states), 1e-3, 1e-3)

    def logits(self, hidden: Float[Tensor, "token hidden"]) -> Float[Tensor, "token vocab"]:
        head, rows = self.transformer.get_output_embeddings(), len(hidden)
        if self.halves and self._plain_head and not hidden.requires_grad:
            if halved([head]) is not None:
                return joined(head, halve=True)(hidden)
        few = hidden.is_cpu and rows < 64 and self.dtype == torch.float32
        if few and self._plain_head and head.weight.is_contiguous() and head.bias is None:
            # As quick as `store_by_columns` is, if the rows fill the CPU's vectors.
            filled = F.pad(hidden, (0, 0, 0, -rows % 16 if rows > 5 else 0))
            return (head.weight @ filled.T).T[:rows].contiguous()
        return self._by_head(hidden) if self._head_is_all else self._by_whole_model(hidden)

    def _by_head(self, hidden: Tensor) -> Tensor:
        with self.autocast():
            logits = self.transformer.get_output_embeddings()(hidden).float().to(self.device)
        return self._cap * torch.tanh(logits / self._cap) if self._cap else logits

    def _by_whole_model(self, hidden: Tensor) -> Tensor:
        """Run the model on one token, and slip the real states in at its head."""
        head = self.transformer.get_output_embeddings()
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        slip = head.register_forward_pre_hook(lambda *_: hidden[None].to(head.weight.device))
        with slip, self.autocast():
            return self.transformer(input_ids=token, use_cache=False).logits[0].float()

    @property
    def _tokens_at_once(self) -> int:
        """Logits for a whole batch would outweigh a small model."""
        return 128 if self.device.type == "cpu" else 2048

    def _through_frozen_head(
        self, states: Float[Tensor, "token hidden"], tokens: Tensor, temperature: float
    ) -> Float[Tensor, " token"]:
        """`masked_logprobs` and its gradient, without keeping any logits for the backward pass.

        With logits W h / T, the gradient of log π(a) by h is (onehot(a) - π) W / T.
        """
        weight, found, slopes = self.transformer.get_output_embeddings().weight, [], []
        kept, back = distinct(torch.cat([states.float(), tokens[:, None]], dim=1))
        with torch.no_grad():
            for part in kept.split(self._tokens_at_once):
                table = self.logits(states[part]).div_(temperature)
                torch.log_softmax(table, dim=-1, out=table)
                found.append(table.gather(1, tokens[part, None]))
                if states.requires_grad:
                    table.exp_().scatter_(1, tokens[part, None], found[-1].expm1())  # π - onehot(a)
                    slopes.append(_product(table, weight) / -temperature)
        logprobs = torch.cat(found)[back, 0]
        if not slopes:
            return logprobs
        # The second term is 0, and has that gradient.
        return logprobs + ((states - states.detach()) * torch.cat(slopes)[back]).sum(dim=-1)

    @torch.no_grad()
    def verify(self) -> None:
        """Refuse an architecture whose logits, as we compute them, are not its forward pass's."""
        name = f"{self.source} ({self.model.config.model_type}) is not supported"
        with explained(name, Exception):
            long = self.probe
            with self.autocast():
                own = self.transformer(input_ids=torch.tensor([long], device=self.device)).logits[0]
            # The shorter text shows whether a token is changed by padding, or by those after it.
            hidden = self.read([long, long[:3]], [len(long), 3])
            ours = self.logits(torch.cat([hidden[0], hidden[1, :3]]))
        if not self.agree(ours, torch.cat([own, own[:3]])):
            raise InputError(
                f"{name}: read token by token, it does not give the logits of its forward pass. "
                "Use a causal language model."
            )
