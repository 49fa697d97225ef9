"""Turning a model's name into a folder: local, cached, built here or downloaded."""

import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import huggingface_hub as hub
import psutil
import torch

from rlhf_nb.errors import InputError
from rlhf_nb.files import read_json

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "original/*", "runs/*", "consolidated*"]
_SETTINGS = ["config.json", "tokenizer*.json", "chat_template.jinja", "modules.json", "*_Pooling/*"]
# An adapter may rely on the tokenizer of its base model.
_TOKENIZERS = ["tokenizer.json", "*.model", "vocab.*", "adapter_config.json"]
_PATIENCE = 30  # seconds for the Hub's first answer


def is_cached(name: str) -> bool:
    """Whether `fetch` would succeed without a network."""
    return name.startswith("tiny:") or Path(name).is_dir() or _cached(name) is not None


def fetch(name: str, *, bits: int | None = None) -> Path:
    """The folder of a model, given a folder, a Hub id or `tiny:<architecture>`.

    With `bits` per weight, a model that would not fit in memory is refused before its download.
    """
    if name.startswith("tiny:"):
        from rlhf_nb.models.tiny import tiny_model

        return tiny_model(name.removeprefix("tiny:"))
    if Path(name).is_dir():
        return Path(name)
    if folder := _cached(name):
        return folder
    info = _ask_the_hub(name)
    if bits:
        _check_memory(name, info, bits)
    safe = any(file.rfilename.endswith(".safetensors") for file in info.siblings or [])
    wanted = [*_SMALL_FILES, "*.safetensors" if safe else "*.bin"]
    print(f"Downloading {name}. This happens once.")
    try:
        return Path(
            hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=_OTHER_RUNTIMES)
        )
    except Exception as error:
        raise _unreachable(name, error) from error


def _cached(name: str) -> Path | None:
    """The cached snapshot, unless the Hub client knows that it lacks a file that loading reads."""
    offline = partial(hub.snapshot_download, ignore_patterns=_OTHER_RUNTIMES, local_files_only=True)
    for weights in ("*model*.safetensors", "*model*.bin"):
        with suppress(ValueError, hub.errors.LocalEntryNotFoundError):  # a malformed id, or a gap
            folder = Path(offline(name, allow_patterns=[*_SETTINGS, weights]))
            # The client cannot vouch for files that transformers fetched one at a time.
            indexes = map(read_json, folder.glob(f"{weights}.index.json"))
            shards = {file for index in indexes for file in index["weight_map"].values()}
            there = {f for f in (weights, *shards, *_TOKENIZERS) if any(folder.glob(f))}
            if {weights, *shards} <= there and there & {*_TOKENIZERS}:
                return folder
    return None


def _ask_the_hub(name: str) -> hub.ModelInfo:
    """Ask in a thread of its own, since a firewall may never answer and the client retries."""
    answers: list[hub.ModelInfo | Exception] = []

    def ask() -> None:
        try:
            answers.append(hub.model_info(name, files_metadata=True, timeout=_PATIENCE))
        except Exception as error:
            answers.append(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    answer = answers[0] if answers else TimeoutError(f"no answer in {_PATIENCE} seconds")
    if isinstance(answer, Exception):
        raise _unreachable(name, answer) from answer
    return answer


def _unreachable(name: str, error: Exception) -> InputError:
    cause = (str(error).strip().splitlines() or [""])[0]
    return InputError(
        f"The model {name!r} is not a folder, is not cached, and could not be fetched from the "
        f"Hugging Face Hub ({type(error).__name__}: {cause}). Check the name and your connection; "
        "a gated model needs `hf auth login`. To work offline, run `rlhf-nb doctor --download` "
        "while connected, or use the tiny profile, which downloads nothing."
    )


def _check_memory(name: str, info: hub.ModelInfo, bits: int) -> None:
    if info.safetensors:
        parameters = info.safetensors.total
    else:  # no count is published: take the larger set of weight files, at 16 bits a weight
        files = info.siblings or []
        sizes = [
            sum(f.size or 0 for f in files if f.rfilename.endswith(end))
            for end in (".bin", ".safetensors")
        ]
        parameters = max(sizes) // 2
    needed = 1.2 * parameters * bits / 8  # a fifth more, for activations
    gpus = range(torch.cuda.device_count())
    held = sum(torch.cuda.get_device_properties(i).total_memory for i in gpus)
    held = held or psutil.virtual_memory().total
    if needed > held:
        raise InputError(
            f"{name} has about {parameters / 1e9:.1f} billion weights and needs at least "
            f"{needed / 2**30:.0f} GB at {bits} bits each; this machine has {held / 2**30:.0f} GB. "
            "Nothing was downloaded. Set quantise to nf4, choose a smaller model, or use the "
            "laptop profile."
        )
