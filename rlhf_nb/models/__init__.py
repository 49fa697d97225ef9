"""Language, value and reward models: loading, adapters, sampling and log-probabilities."""
