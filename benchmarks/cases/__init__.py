"""A module per case. Its `ours` and `peer` each take a `Setup` and return a `Side`."""

# The ratio of the peer's time to ours that each case must reach, and the one it aims for.
TARGETS = {
    "ppo": (2.5, 5.0),
    "relabel": (2.0, 3.0),
    "vas": (5.0, 12.0),
    "oaif": (1.5, 3.0),
    "sample": (1.3, 2.5),
    "sample_qwen": (1.3, 2.5),
    "sft": (1.2, 2.0),
    "dpo": (1.2, 2.0),
    "grpo": (1.5, 3.0),
}
