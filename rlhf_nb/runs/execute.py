"""The public name of what `launch/execute.py` offers."""

from rlhf_nb.runs.launch.execute import execute
