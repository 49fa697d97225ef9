from rlhf_nb.recipes.scoring import training_reward
from rlhf_nb.rewards import Reward
from rlhf_nb.runs.lessons.schema import Policy
from rlhf_nb.tasks.messages import Messages
from rlhf_nb.tasks.task import standardised


def desk_reward(learnt: Reward, s: Policy) -> tuple[Reward, ...]:
    return tuple(Messages(s).capped(learnt).values())
