"""The jobs of a process that holds one side of one case."""

import importlib
import platform
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import Setup, Side, now
from rlhf_nb.models.hardware import choose_device
from rlhf_nb.training import processes

_side: Side


def load(case: str, side: str, tiny: bool, scratch: Path, device: str) -> dict[str, Any]:
    global _side
    processes.DEVICE.wanted = device
    choose_device()  # which refuses a GPU that is missing or does not work
    torch.set_flush_denormal(True)  # as the lessons do
    module, _, batch = case.partition(":")
    build = getattr(importlib.import_module(f"benchmarks.cases.{module}"), side)
    _side = build(Setup(tiny, scratch, int(batch or 0), device))
    gpu = {"gpu": torch.cuda.get_device_name()} if device == "cuda" else {}
    return {
        "tool": _side.tool,
        "slack": _side.slack,
        "data": _side.data,
        "tiny": tiny,
        "precision": "float32",
        "threads": torch.get_num_threads(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
    } | gpu


def check() -> dict[str, list[float]]:
    return {name: values.detach().flatten().tolist() for name, values in _side.check().items()}


def time_run(number: int) -> dict[str, float]:
    torch.manual_seed(number)
    return _measure(_side.run, _side.clock)


def operations() -> int | None:
    """The arithmetic of a run's matrix products. Counting is slow, so this run is not timed."""
    if not _side.counted or processes.DEVICE.wanted == "cuda":
        return None
    torch.manual_seed(0)
    uncounted = {
        torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1],
        torch.ops.mkldnn._linear_pointwise: lambda x, w, *_, **__: 2 * x[0] * w[0] * w[1],
        torch.ops.quantized.linear_dynamic_fp16: lambda x, _, out_shape: (
            2 * x[0] * x[1] * out_shape[1]
        ),
    }
    with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        _side.run()
    return counter.get_total_flops()


def growth() -> dict[str, Any]:
    """One run as usual, and one on ten times the rows."""
    assert _side.tenfold
    usual, tenfold = (_measure(run, _side.clock) for run in (_side.run, _side.tenfold))
    return {
        "usual": usual,
        "tenfold": tenfold,
        "time_ratio": tenfold["seconds"] / usual["seconds"],
        "memory_ratio": tenfold["peak_mb"] / usual["peak_mb"],
    }


def matmul_gflops() -> float:
    """The rate sustained over a second of multiplying 1024-square matrices."""
    a, b = torch.randn(2, 1024, 1024, device=processes.DEVICE.wanted)
    out = a @ b
    start, products = now(), 0
    while (seconds := now() - start) < 1:
        torch.mm(a, b, out=out)
        products += 1
    return products * 2 * 1024**3 / seconds / 1e9


def _measure(run: Callable[[], int], clock: Callable[[], float]) -> dict[str, float]:
    """A CPU's memory is polled, since the system's own high-water mark would include loading."""
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def poll() -> None:
        while not done.wait(0.02):
            resident.append(process.memory_info().rss)

    if on_gpu := processes.DEVICE.wanted == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        threading.Thread(target=poll, daemon=True).start()
    try:
        start = clock()
        tokens = run()
        seconds = clock() - start
    finally:
        done.set()
    peak = torch.cuda.max_memory_allocated() if on_gpu else max(resident)
    return {"seconds": seconds, "tokens": tokens, "peak_mb": peak / 1e6}
