"""Learn RLHF and experiment with it. docs/api.md lists the public names."""

import os

from rlhf_nb.errors import InputError

# Read by the Hugging Face libraries and PyTorch as they are imported or first used.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

__all__ = ["InputError"]
