"""The public name of what `training/optimiser.py` offers."""

from rlhf_nb.runs.training.optimiser import Optimiser
