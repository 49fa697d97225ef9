import re
from pathlib import Path

import torch


def test_the_training_example_runs_and_learns(capsys):
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
    torch.manual_seed(0)
    exec(re.findall(r"```python\n(.*?)```", page, flags=re.S)[1], {})
    rewards = [float(line) for line in capsys.readouterr().out.split()]
    assert len(rewards) == 10 and sum(rewards[-3:]) > sum(rewards[:3])
