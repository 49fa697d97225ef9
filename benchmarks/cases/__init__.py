"""A module per case. Its `ours` and `peer` each take a `Setup` and return a `Side`."""

# The ratio of the peer's time to ours that each case must reach, if any, and the one it aims for.
TARGETS: dict[str, tuple[float | None, float]] = {
    "ppo": (3.0, 5.0),
    "relabel": (2.5, 5.0),
    "vas": (8.0, 12.0),
    "oaif": (2.0, 3.0),
    "sample": (2.5, 4.0),
    "sample_qwen": (2.5, 4.0),
    "long:1": (2.0, 3.0),
    "long:16": (2.0, 3.0),
    "long:64": (1.5, 3.0),
    "long_lora:16": (2.0, 3.0),
    "llama:1": (None, 1.0),
    "llama:16": (None, 1.0),
    "llama:64": (None, 1.0),
    "sft": (2.5, 4.0),
    "dpo": (2.5, 4.0),
    "grpo": (2.5, 4.0),
    "grpo_chat": (2.5, 4.0),
}
