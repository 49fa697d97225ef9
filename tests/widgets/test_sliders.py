"""The widgets that run no model: moving a control changes what they show."""

import ipywidgets
import pytest

from rlhf_nb.errors import InputError
from rlhf_nb.files import write_json
from rlhf_nb.views.widgets import _panel, clipping_view, picks_view


@pytest.fixture
def opened(monkeypatch):
    monkeypatch.delenv("RLHF_NB_HEADLESS", raising=False)
    monkeypatch.setattr(_panel, "display", lambda *_, **__: None)

    def controls(kind):
        panel = _panel._open[-1]
        return panel, [widget for widget in _panel._tree(panel.root) if isinstance(widget, kind)]

    yield controls
    while _panel._open:
        _panel._open[-1].close()


def test_the_clip_takes_the_gradient_only_on_the_side_that_the_advantage_wants(opened):
    clipping_view(0.2)
    panel, (ratio, width) = opened(ipywidgets.FloatSlider)
    for ratio.value, width.value, good, bad in [
        (0.6, 0.2, "pushed up", "no gradient"),
        (1.0, 0.2, "pushed up", "pushed down"),
        (1.4, 0.2, "no gradient", "pushed down"),
        (1.4, 0.5, "pushed up", "pushed down"),
    ]:
        assert f"(A = +1): {good}. A bad token (A = -1): {bad}" in panel.result.value


def test_the_picks_follow_n_and_stay_text(opened, tmp_path, odd):
    with pytest.raises(InputError, match="no picks"):
        picks_view(tmp_path)
    picks = [[{"reply": reply, "proxy": 1.0, "gold": 2.0}] for reply in ("The first.", odd)]
    record = {"format": 1, "n": [1, 2], "prompts": [odd], "picks": {"few": picks}}
    write_json(tmp_path / "picks.json", record)
    picks_view(tmp_path)
    panel, [size] = opened(ipywidgets.SelectionSlider)
    assert "The first." not in panel.result.value and "<script>" not in panel.result.value
    size.value = 1
    assert "The first." in panel.result.value
