import importlib
import json
import math
import runpy
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest

ROOT = Path(__file__).resolve().parents[2]


def run_tiny(case, path, *options):
    command = [sys.executable, "-m", "benchmarks", case, "--tiny", "--json", str(path)]
    subprocess.run([*command, *options], cwd=ROOT, check=True)
    return json.loads(path.read_text(encoding="utf-8"))


def test_a_case_adds_its_figures_to_an_existing_file(tmp_path):
    path = tmp_path / "figures.json"
    path.write_text('{"sft": {"ratio": 7}}', encoding="utf-8")
    figures = run_tiny("vas", path)
    assert figures["sft"] == {"ratio": 7}
    vas = figures["vas"]
    assert len(vas["ours_runs_s"]) == len(vas["peer_runs_s"]) == 3
    assert vas["ours_s"] == median(vas["ours_runs_s"])
    assert vas["ratio"] == vas["peer_s"] / vas["ours_s"]
    assert vas["ours_tokens"] == vas["peer_tokens"] == 57 + 16
    assert vas["peak_mb"] > 0


@pytest.mark.parametrize(
    ("case", "peer", "drawn"),
    [
        ("dpo", "DPOTrainer", None),
        ("grpo", "GRPOTrainer", 6 * 8 * 16),
        ("long:1", "generate", 256),
    ],
)
def test_both_sides_agree_and_do_the_same_work(case, peer, drawn, tmp_path):
    """The command fails if their numbers or their counts of tokens differ."""
    figures = run_tiny(case, tmp_path / "figures.json")[case]
    assert figures["peer"].startswith(peer)
    assert figures["ours_tokens"] > 0
    if drawn:
        assert figures["ours_tokens"] == figures["peer_tokens"] == drawn


@pytest.mark.gpu
def test_both_sides_run_on_the_device_that_is_named(request, tmp_path):
    device = request.config.option.device
    figures = run_tiny("sft", tmp_path / "figures.json", "--device", device)["sft"]
    assert ("gpu" in figures) == (device == "cuda")
    assert figures["peak_mb"] > 0 and figures["peer_peak_mb"] > 0


@pytest.fixture
def load(monkeypatch):
    """For a case's sides in this process, which spares the command's imports."""
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def numbers(side):
    return {name: values.flatten().tolist() for name, values in side.check().items()}


def test_both_sides_decode_with_the_adapter(load, tmp_path):
    setup, case = load("common").Setup(True, tmp_path, 16), load("cases.long_lora")
    without = numbers(load("cases.long").ours(setup))
    assert numbers(case.ours(setup)) == numbers(case.peer(setup)) != without


def test_both_sides_agree_on_a_step_of_real_chats(load, monkeypatch, tmp_path):
    setup, case = load("common").Setup(True, tmp_path), load("cases.grpo_chat")
    monkeypatch.setattr(case, "NEW", 4)
    ours, peer = case.ours(setup), case.peer(setup)
    load("compare").largest_difference(numbers(ours), numbers(peer))
    assert ours.run() == peer.run() == 4 * 4 * 4


@pytest.mark.parametrize(("found", "remedy"), [(False, "pip install"), (True, "GGUF_CONVERTER")])
def test_the_llama_case_says_what_to_install(found, remedy, load, monkeypatch, tmp_path):
    case = load("cases.llama")
    monkeypatch.setattr(case, "find_spec", lambda _: found)
    monkeypatch.delenv("GGUF_CONVERTER", raising=False)
    with pytest.raises(case.InputError, match=remedy):
        case.ours(load("common").Setup(False, tmp_path, 1))


@pytest.mark.parametrize("peer", [{"x": [1.01]}, {"x": [math.nan]}, {"x": []}, {"y": [1.0]}])
def test_sides_that_disagree_are_refused(peer, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    compare = runpy.run_path(str(ROOT / "benchmarks" / "compare.py"))
    with pytest.raises(compare["Disagreement"]):
        compare["largest_difference"]({"x": [1.0]}, peer)


@pytest.mark.parametrize(
    ("case", "refusal"), [("llama:1", "on a CPU only"), ("vas", "GPU cannot be used")]
)
def test_the_cpu_is_never_timed_in_place_of_a_gpu(case, refusal, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    command = [sys.executable, "-m", "benchmarks", case, "--tiny", "--device", "cuda"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode and refusal in done.stderr
