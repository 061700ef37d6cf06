"""The look that plots and overlays share."""

from itertools import cycle
from typing import Any

from matplotlib import colormaps, colors

from twoaspect_jax.labels import CHALLENGE, LabelSet, match_names

_COLOURS = ("#9aa3ad", "#e5484d", "#5fa83f", "#9b6bdf", "#f5b81c", "#3e8ed9", "#f2803a", "#2bb3a8")
BLUE, ORANGE, INK = "#2b6cb0", "#dd6b20", "#22272e"

PLOT_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # TrueType, since journals refuse Type 3
    "savefig.dpi": 140,
    "text.parse_math": False,  # a name with dollar signs stays text
}


def expression_colours(label_set: LabelSet) -> dict[str, str]:
    """An expression of the challenge has its own colour in any label set."""
    names = label_set.expressions
    own = {i: _COLOURS[j] for i, j in match_names(names, CHALLENGE.expressions).items()}
    pastels = [colors.to_hex(colormaps["tab20"](index)) for index in range(1, 20, 2)]
    spare = cycle([colour for colour in _COLOURS[::-1] if colour not in own.values()] + pastels)
    return {name: own.get(index) or next(spare) for index, name in enumerate(names)}
