"""From a lesson's settings to what its loop needs, and from the result to a verdict."""

from rlhf_nb.recipes.building import (
    loading,
    ppo_config,
    prepare_hardware,
    sampling_for,
    steps_for,
    trainable,
)
from rlhf_nb.recipes.checking import checked_reward, grpo_config, repeated_scores, with_more_tokens
from rlhf_nb.recipes.contest import (
    Contest,
    at_checkpoints,
    frontier_rows,
    gold_at,
    seconds,
    with_gold,
)
from rlhf_nb.recipes.evaluator import evaluator_steps, examine
from rlhf_nb.recipes.offline import (
    agreement_headline,
    fixed_pairs,
    implied_reward,
    labeller_for,
    offline_examiner,
    pairs_to_train_on,
    preferred,
    with_answerless,
)
from rlhf_nb.recipes.pool import gold_reward, pools_for
from rlhf_nb.recipes.pushing import doublings, draw_labels, fall_from_peak, pushed, save_picks
from rlhf_nb.recipes.relabelling import relabel_all, tally, verdicts_on, vet
from rlhf_nb.recipes.reward_training import new_reward_model, without_ties
from rlhf_nb.recipes.scoring import annotator_for, learnt_reward
from rlhf_nb.recipes.starting_policy import base_model, reference_for
from rlhf_nb.recipes.value_models import (
    best_strength,
    mixed,
    new_value_model,
    replies_to_learn_from,
    scored,
    value_labels,
    value_parts,
    value_source,
    vas_plan,
)
from rlhf_nb.recipes.verdict import (
    Examiner,
    by_instruction,
    changes,
    examiner_for,
    headline,
    interval,
    write_heldout,
)
from rlhf_nb.recipes.workbench import Bench
