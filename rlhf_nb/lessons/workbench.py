from rlhf_nb.recipes import Bench
