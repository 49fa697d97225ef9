from rlhf_nb.recipes import relabel_all, tally, verdicts_on
