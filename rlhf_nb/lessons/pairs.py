from rlhf_nb.recipes.reward_training import fit, new_reward_model
from rlhf_nb.tasks import agreement, load_pairs
