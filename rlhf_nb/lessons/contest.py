from rlhf_nb.recipes.contest import Contest, frontier_rows, gain, seconds, with_gold
