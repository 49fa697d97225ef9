"""A folder for each lesson, and the steps from settings to models that several of them share.

The shared names load when they are first used, so that settings are checked without torch.
"""

from importlib import import_module
from typing import Any

_SHARED = {
    "recipes.building": "loading optimiser_for prepare_hardware sampling_for steps_for trainable",
    "recipes.scoring": "examiner_for learnt_reward",
    "recipes.starting_policy": "base_model reference_for",
    "evaluation.verdict": "Examiner changes gain headline interval write_heldout",
    "maths.groups": "doublings",
    "methods.dpo": "fixed_pairs",
}


def __getattr__(name: str) -> Any:
    for module in (module for module, names in _SHARED.items() if name in names.split()):
        return getattr(import_module(f"rlhf_nb.{module}"), name)
    raise AttributeError(f"rlhf_nb.recipes has no {name}. CHANGELOG.md says where names have gone.")
