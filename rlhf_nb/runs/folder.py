"""The public name of what `storage/folder.py` offers."""

from rlhf_nb.runs.storage.folder import finished
