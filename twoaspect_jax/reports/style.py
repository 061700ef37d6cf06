"""The look that plots and overlays share."""

from typing import Any

from twoaspect_jax.labels import EXPRESSIONS

_COLOURS = ("#9aa3ad", "#e5484d", "#5fa83f", "#9b6bdf", "#f5b81c", "#3e8ed9", "#f2803a", "#2bb3a8")
EXPRESSION_COLOURS = dict(zip(EXPRESSIONS, _COLOURS, strict=True))
BLUE, ORANGE, INK = "#2b6cb0", "#dd6b20", "#22272e"

PLOT_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.frameon": False,
    "savefig.dpi": 140,
    "text.parse_math": False,  # a name with dollar signs stays text
}
