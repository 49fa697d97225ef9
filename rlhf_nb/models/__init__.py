"""Language, value and reward models: loading, adapters, sampling and log-probabilities."""

from rlhf_nb.models.hardware import import_bitsandbytes

import_bitsandbytes()  # before transformers or PEFT does
