"""Widgets for looking inside rewards, generation and training. docs/workbench.md describes them.

Each displays itself, together with a static form of its first state for readers without a kernel.
"""

from rlhf_nb.views.widgets._clipping import clipping_view
from rlhf_nb.views.widgets._inspector import reward_inspector
from rlhf_nb.views.widgets._labeller import pair_browser
from rlhf_nb.views.widgets._microscope import vas_microscope
from rlhf_nb.views.widgets._picks import picks_view
from rlhf_nb.views.widgets._playground import playground
from rlhf_nb.views.widgets._training import live_view, training_view
