"""The public name of what `storage/checkpoints.py` offers."""

from rlhf_nb.runs.storage.checkpoints import checkpoints, load_weights
