from rlhf_nb.recipes import base_model, sampling_for, trainable
from rlhf_nb.recipes.starting_policy import starting_policy
from rlhf_nb.tasks.task import written_replies
