"""PPO's clipped loss for one token, as its probability moves."""

import base64

import ipywidgets as w
import torch

from rlhf_nb.maths import clipped_policy_loss
from rlhf_nb.views.style import BLUE, GREY, ORANGE, panels, picture
from rlhf_nb.views.widgets import _panel as ui

_TITLE = "Clipping"


def _loss(ratio: float, advantage: float, clip: float) -> tuple[float, float]:
    """The loss, and its slope against the ratio."""
    at, one = torch.tensor([[ratio]], requires_grad=True), torch.ones(1, 1)
    with torch.enable_grad():
        loss = clipped_policy_loss(at.log(), 0 * one, advantage * one, one.bool(), clip=clip)
        return loss.item(), torch.autograd.grad(loss, at)[0].item()


def _page(ratio: float, clip: float) -> str:
    figure, axes = panels(2, height=2.9)
    ratios, said = [0.4, 1 - clip, 1 + clip, 1.6], []
    for ax, advantage, kind in zip(axes, (1.0, -1.0), ("good", "bad"), strict=True):
        loss, slope = _loss(ratio, advantage, clip)
        ax.axvspan(1 - clip, 1 + clip, color=GREY, alpha=0.12, label="1 ± ε")
        ax.plot(ratios, [-advantage * r for r in ratios], ":", color=GREY, label="unclipped")
        ax.plot(ratios, [_loss(r, advantage, clip)[0] for r in ratios], color=BLUE, label="clipped")
        ax.plot(ratio, loss, "o", color=ORANGE, markersize=9)
        push = "no gradient" if not slope else "pushed up" if slope < 0 else "pushed down"
        said.append(f"A {kind} token (A = {advantage:+.0f}): {push}")
        ax.set(title=said[-1], xlabel="ratio ρ = π / π_old", ylabel="loss")
    axes[0].legend()
    data = base64.b64encode(picture(figure).data).decode("ascii")
    return (
        f'<img style="max-width:100%" alt="{". ".join(said)}" src="data:image/png;base64,{data}">'
    )


def clipping_view(clip: float = 0.2) -> None:
    """Drag one token's ratio along the loss, for a positive and for a negative advantage."""
    clip = min(max(clip, 0.05), 0.55)
    first_state = _page(1.3, clip)
    if ui.shown_headless(_TITLE, first_state):
        return

    panel = ui.Panel(_TITLE, "Training rolls the dot downhill.", uses_models=False)
    ratio = w.FloatSlider(1.3, min=0.4, max=1.6, step=0.02, continuous_update=False)
    width = w.FloatSlider(clip, min=0.05, max=0.55, step=0.05, continuous_update=False)

    def draw() -> None:
        panel.result.value = _page(ratio.value, width.value)

    panel.result.value = first_state
    panel.watch(draw, ratio, width)
    controls = ui.row(ui.field("Ratio ρ", ratio), ui.field("Clip ε", width))
    panel.show(first_state, controls, panel.message, panel.result)
