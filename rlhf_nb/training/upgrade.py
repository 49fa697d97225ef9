"""Older run folders, brought up to date as they are read. Nothing on disk is changed.

All that is known of earlier releases stands here. Their folders did not say what they hold.
"""

from pathlib import Path
from typing import Any

from rlhf_nb.files import read_json

# By the run's name: the models that it saved, and the stages whose policies are worth a look.
_HELD: dict[str, tuple[dict[str, str], dict[str, str]]] = {
    "evaluator": ({"adapter": "evaluator"}, {}),
    "relabel": ({"reward_model": "reward"}, {}),
    "ppo": (
        {"reward_model": "reward", "policy": "policy"},
        {"hacked": "PPO, hacked", "kl_alone": "PPO, KL alone", "ppo": "PPO"},
    ),
    "vas": ({"value_model": "value", "relevance_model": "value"}, {}),
    "oaif": ({"adapter": "policy"}, {"oaif": "OAIF"}),
    "compare": ({"adapter": "policy", "policy": "policy"}, {}),
    "dpo": ({"adapter": "policy"}, {"dpo_alone": "DPO alone", "dpo": "offline DPO"}),
    "grpo": ({"adapter": "policy"}, {"grpo": "GRPO"}),
    "overopt": ({"reward_model": "reward"}, {}),
}
_WROTE = (
    "adapter heldout.jsonl metrics.json picks.json policy pool.jsonl relabelled relabelled.jsonl "
    "relabelled_eval.jsonl relevance_model reward_model training value_model warm_start"
).split()


def upgraded(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The content of a `run.json` or a `metrics.json`, as it would be written today."""
    if "wrote" in record or "holds" in record or "settings" not in record:
        return record
    s, name = dict(record["settings"]), record.get("lesson") or folder.name.partition(".")[0]
    # The desk once had messages without notes. Such a run opens, but its task is gone.
    had_a_desk = name in ("evaluator", "relabel", "ppo", "vas", "compare")
    desk = s.pop("desk", "messages")
    gone = had_a_desk and desk == "messages" and not s.get("data")
    more: dict[str, Any] = {"retired": {"desk": desk}} if gone else {}
    s |= {"first_rows": True} if s.get("data") or s.get("eval_data") else {}
    if name == "relabel" and not any(map(s.get, ("data", "reward_model", "reward_template"))):
        s["reward_template"] = "{reply}\nThe tone of this reply is"  # it did not read the prompt
    if "owner" in record:
        more |= {"wrote": _WROTE, "may_change": ["resume", "steps", "save_every", "output_dir"]}
    else:
        more["holds"] = _holds(name, s, record, folder)
    return record | {"settings": s} | more


def _holds(name: str, s: dict[str, Any], metrics: dict[str, Any], folder: Path) -> dict[str, Any]:
    def some(*names: str) -> dict[str, Any]:
        return {key: s[key] for key in names if s.get(key) is not None}

    saved, policies = _HELD.get(name, ({}, {}))
    lora = {key: s.get(f"lora_{key}") for key in ("rank", "alpha", "targets")}
    described = {
        "start": "warm_start" if (folder / "warm_start").is_dir() else s.get("model"),
        "copy": {"lora": lora} if lora["rank"] else {"top_blocks": s.get("top_blocks")},
    }
    if name == "compare":  # which started and sampled as PPO did
        s = read_json(folder.with_name("ppo") / "metrics.json").get("settings", {})
        base = read_json(folder / "adapter" / "base_model.json").get("path")
        described = {"start": base.removeprefix("../") if base else "../ppo/warm_start"}
    holds: dict[str, Any] = {
        "models": {key: {"role": role} | described for key, role in saved.items()},
        "policies": policies,
        "loading": some("quantise", "max_length", "template_options", "templated"),
        "sampling": some("max_new_tokens", "temperature", "top_k", "top_p", "stop"),
    }
    holds["sampling"] |= {"trim": True} if name == "oaif" and s["template"] == "auto" else {}
    if name == "vas":
        holds["guide"] = {"strengths": metrics["strengths"], "k": s["candidates"]} | described
    return holds
