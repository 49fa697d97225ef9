"""python -m benchmarks [CASE...] --json FILE"""

import argparse
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from benchmarks.cases import TARGETS
from benchmarks.compare import compare
from rlhf_nb.errors import InputError
from rlhf_nb.files import write_text


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description="See docs/performance.md.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(TARGETS)}; or all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="add the results to this file")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each side, from 3")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the code only")
    parser.add_argument("--no-growth", action="store_true", help="skip ten times the pairs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of both sides")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in TARGETS]:
        parser.error(f"there is no case {unknown[0]!r}: choose from {', '.join(TARGETS)}")
    able = [name for name in TARGETS if args.device == "cpu" or not name.startswith("llama:")]
    if not {*args.cases} <= {*able}:
        parser.error("the llama cases run on a CPU only")
    if args.repeats < 3:
        parser.error("--repeats must be at least 3")
    try:
        _merge(args.json, {})
    except (OSError, ValueError) as error:
        parser.error(f"cannot add results to {args.json}: {error}")

    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first if args.device == "cuda" else "-1"
    failed = []
    for name in args.cases or able:
        growth = name == "relabel" and not args.no_growth
        try:
            result = compare(name, args.tiny, args.repeats, growth, args.device)
        except Exception as error:  # the other cases are still worth having
            told = isinstance(error, InputError)  # such as what to install
            print(f"{name}: {error}" if told else traceback.format_exc(), file=sys.stderr)
            failed.append(name)
            continue
        print(_summary(name, result), flush=True)
        _merge(args.json, {name: result})
    if failed:
        print(f"No result for {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))


def _merge(path: Path | None, new: dict[str, Any]) -> None:
    if path is None:
        return
    old = json.loads(path.read_text(encoding="utf-8") or "{}") if path.exists() else {}
    if not isinstance(old, dict):
        raise ValueError("it holds no JSON object")
    write_text(path, json.dumps(old | new, indent=2) + "\n")


def _summary(name: str, r: dict[str, Any]) -> str:
    if "gpu" in r:
        return (
            f"{name}: ours {r['ours_s']:.3f} s, peer {r['peer_s']:.3f} s, ratio {r['ratio']:.2f}, "
            f"{r['peak_mb']:.0f} MB on {r['gpu']}"
        )
    must = f"must {r['must']:g}, " if r["must"] else ""
    text = (
        f"{name}: ours {r['ours_s']:.2f} s, peer {r['peer_s']:.2f} s, ratio {r['ratio']:.2f} "
        f"({must}goal {r['goal']:g}), {r['peak_mb']:.0f} MB"
    )
    if "matmul_share" in r:
        text += f", {r['matmul_share']:.0%} of {r['matmul_gflops']:.0f} GFLOP/s"
    if growth := r.get("growth"):
        text += (
            f"\n{name} at ten times the rows: time x{growth['time_ratio']:.1f}, "
            f"memory x{growth['memory_ratio']:.2f}"
        )
    return text


if __name__ == "__main__":
    sys.exit(main())
