"""`rlhf-nb evaluate` and `rlhf-nb versus`: from their options to a table, JSON and a plot."""

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rlhf_nb import notices
from rlhf_nb.errors import InputError
from rlhf_nb.files import atomic, write_json
from rlhf_nb.recipes import audit, versus
from rlhf_nb.records import read_rows, write_jsonl
from rlhf_nb.rewards import Reward
from rlhf_nb.runs import processes
from rlhf_nb.runs.course import course_root
from rlhf_nb.runs.storage.history import next_aside
from rlhf_nb.views import findings


def evaluate(o: Namespace) -> None:
    folder, counts = _begin(o), Counter[str]()
    read = read_rows(
        o.pairs, "pairs", split=o.split, columns=o.columns, counts=counts, for_rewards=True
    )
    rows = list(read)
    audit.check_columns(rows, o.by)
    result = audit.audit(_reward(o.reward, o), rows, o.by) | {"rows": counts}
    print(findings.audit_table(result))
    for reason in counts.keys() - {"read"}:
        print(f"Left out: {counts[reason]} ({reason}).")
    _keep(folder, o.command, result, findings.audit_figure(result))


def compare(o: Namespace) -> None:
    folder, runs = _begin(o), [versus.run_in(name) for name in (o.a, o.b)]
    known = [run for run in runs if run]
    if o.data:
        read = read_rows(o.data, "prompts", split=o.split, columns=o.columns, for_rewards=True)
        rows = list(islice(read, o.size))
    elif known:
        rows = versus.heldout_of(known[0])[: o.size]
        if len(known) == 2 and {r["prompt"] for r in rows} - {
            r["prompt"] for r in versus.heldout_of(known[1])
        }:
            notices.warn(
                "seen", f"{o.b} held other prompts out, and may have trained on these. Give --data."
            )
    else:
        raise InputError("Give --data: two models have no held-out prompts of their own.")
    judge = _reward(o.judge, o) if o.judge else versus.gold_judge(known)
    a, b = (versus.Side.open(name, run) for name, run in zip((o.a, o.b), runs, strict=True))
    sampling = {"max_new_tokens": o.max_new_tokens, "temperature": o.temperature}
    result, replies = versus.versus(a, b, rows, judge, seed=o.seed, **sampling)
    print(findings.versus_table(result))
    write_jsonl(folder / "replies.jsonl", replies)
    _keep(folder, o.command, result, findings.versus_figure(result))


def _begin(o: Namespace) -> Path:
    notices.clear()
    processes.DEVICE.wanted = o.device
    folder = Path(o.output_dir or next_aside(course_root() / "runs" / o.command))
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise InputError(f"--output-dir needs a folder, which {folder} cannot be.")
    return folder


def _reward(spec: str, o: Namespace) -> Reward:
    return audit.open_reward(
        spec,
        template=o.reward_template,
        label=o.reward_label,
        evaluator=o.evaluator,
        max_length=o.max_length,
    )


def _keep(folder: Path, name: str, result: Mapping[str, Any], figure: Figure) -> None:
    write_json(folder / f"{name}.json", {"format": 1, **result, **notices.kept()})
    with atomic(folder / f"{name}.png") as draft:
        figure.savefig(draft, format="png", dpi=120)
    notices.print_counts()
    print(f"See {name}.json and {name}.png in {folder}")
