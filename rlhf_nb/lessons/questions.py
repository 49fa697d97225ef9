from rlhf_nb.recipes import examine
from rlhf_nb.tasks import evaluator_data
