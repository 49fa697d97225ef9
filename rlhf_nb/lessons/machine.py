from rlhf_nb.recipes import prepare_hardware
