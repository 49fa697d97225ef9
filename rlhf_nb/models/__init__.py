"""Language, value and reward models: loading, adapters, sampling and log-probabilities."""

from rlhf_nb.models.hardware import import_bitsandbytes

import_bitsandbytes()  # before transformers or PEFT does

# ruff: noqa: E402
from rlhf_nb.models.actor_critic import ActorCritic
from rlhf_nb.models.classifier import Classifier
from rlhf_nb.models.language import LanguageModel
from rlhf_nb.models.loading import Loading
from rlhf_nb.models.samples import Sample, Samples, Sampling
from rlhf_nb.models.value import Guide, ValueModel
