"""A language model's output head, from hidden states to logits, with its fast paths."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from rlhf_nb.errors import InputError, explained
from rlhf_nb.models.network import Network


class WithHead(Network):
    """All that the sampler and the guide need of a language model."""

    @property
    def end_ids(self) -> set[int]:
        more = self.transformer.generation_config.eos_token_id
        own = self.codec.tokenizer.eos_token_id, self.codec.end_id
        return {*own, *(more if isinstance(more, list) else [more])}

    @property
    def _plain_head(self) -> bool:
        """Whether the logits are just a frozen matrix times the hidden state."""
        head = self.transformer.get_output_embeddings()
        if not self.splits or type(head) is not nn.Linear:
            return False
        return not (head.weight.requires_grad or head.weight.is_meta)  # meta: offloaded from a GPU

    def logits(self, hidden: Float[Tensor, "token hidden"]) -> Float[Tensor, "token vocab"]:
        head = self.transformer.get_output_embeddings()
        few = hidden.is_cpu and len(hidden) < 64 and self.dtype == torch.float32
        if few and self._plain_head and head.weight.is_contiguous():
            return (head.weight @ hidden.T).T.contiguous()  # as quick as `store_by_columns` is
        with self.autocast():
            if self.splits or self.model.config.is_encoder_decoder:
                return head(hidden).float().to(self.device)
            # Some architectures cap or scale their logits. So run the whole model on one token,
            # and slip the real states in at its head.
            with head.register_forward_pre_hook(lambda *_: hidden[None].to(head.weight.device)):
                token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
                return self.transformer(input_ids=token, use_cache=False).logits[0].float()

    def _through_frozen_head(
        self, states: Float[Tensor, "token hidden"], tokens: Tensor, temperature: float
    ) -> Float[Tensor, " token"]:
        """`masked_logprobs` and its gradient, without keeping any logits for the backward pass.

        With logits W h / T, the gradient of log π(a) by h is (onehot(a) - π) W / T.
        """
        with torch.no_grad():
            table = self.logits(states).div_(temperature)
            torch.log_softmax(table, dim=-1, out=table)
            logprobs = table.gather(1, tokens[:, None])
            if not states.requires_grad:
                return logprobs[:, 0]
            table.exp_().scatter_(1, tokens[:, None], logprobs.expm1())  # now π - onehot(a)
            weight = self.transformer.get_output_embeddings().weight
            slope = (table.to(weight) @ weight).to(table) / -temperature
        # The second term is 0, and has that gradient.
        return logprobs[:, 0] + ((states - states.detach()) * slope).sum(dim=-1)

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
