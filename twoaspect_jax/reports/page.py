"""The HTML report. It holds its own pictures, and has no script and no link to anything."""

import base64
import io
from collections.abc import Sequence

import jinja2
import matplotlib
from matplotlib.figure import Figure

from twoaspect_jax.reports import figures, tables
from twoaspect_jax.reports.runs import RunStudy
from twoaspect_jax.reports.style import PLOT_STYLE

Plots = dict[str, figures.Plot | None]  # by name


def draw_plots(runs: Sequence[RunStudy]) -> tuple[Plots, list[Plots]]:
    """Those of all runs together, and each run's own."""
    of_one = figures.agreement, figures.timelines, figures.attention_maps, figures.perspectives
    with matplotlib.rc_context(PLOT_STYLE):
        shared = {"curves": figures.curves(runs), "au_scores": figures.au_scores(runs)}
        return shared, [{draw.__name__: draw(run) for draw in of_one} for run in runs]


def render_page(runs: Sequence[RunStudy], plots: Plots, run_plots: list[Plots]) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    templates.filters.update(png=_data_address, number=tables.number, interval=tables.interval)
    with matplotlib.rc_context(PLOT_STYLE):
        return templates.get_template("page.html").render(
            runs=runs, plots=plots, run_plots=run_plots, titles=tables.TITLES
        )


def _data_address(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
