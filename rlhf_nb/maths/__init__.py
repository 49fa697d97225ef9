"""The formulas of RLHF: tensors in, tensors out.

Replies are padded on the right. Wherever `mask` is false a value is padding: it may hold anything,
and it changes no result.
"""

from rlhf_nb.maths.advantages import gae, kl_shaped_rewards, td_lambda_targets
from rlhf_nb.maths.decoding import draw, guided_logits, next_token_logprobs
from rlhf_nb.maths.groups import (
    best_of_n_weights,
    group_advantages,
    pass_at_k,
    reinforce_advantages,
    rloo_advantages,
)
from rlhf_nb.maths.intervals import mean_interval, share_interval
from rlhf_nb.maths.kl import KLController, best_of_n_kl_bound, kl_estimate
from rlhf_nb.maths.losses import (
    bradley_terry_loss,
    clipped_policy_loss,
    clipped_value_loss,
    dpo_loss,
    dpo_variant_loss,
    grpo_loss,
    implicit_reward,
    ipo_loss,
    length_aware_loss,
    likelihood_loss,
    sft_loss,
    value_loss,
)
from rlhf_nb.maths.masking import masked_logprobs, masked_mean, sequence_logprobs, whiten
from rlhf_nb.maths.scaling import ScoreScaler
from rlhf_nb.maths.scores import (
    best_and_worst,
    label_chance,
    should_flip,
    soft_minimum,
    yes_no_score,
)
