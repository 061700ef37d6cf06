"""Each of a report's figures as a file for a paper, with its data beside it."""

from pathlib import Path

import matplotlib

from twoaspect_jax.files import whole_or_absent
from twoaspect_jax.outputs import Kind, begins_with_line, check_outputs
from twoaspect_jax.reports.figures import Plot
from twoaspect_jax.reports.page import Plots
from twoaspect_jax.reports.style import PLOT_STYLE
from twoaspect_jax.spreadsheets import write_table

MARK = "A figure by twoaspect"
FIGURE = Kind.marked("a report's figure", MARK)
PRINT_DPI = 300  # of the pictures within


def write_figures(folder: Path, suffix: str, plots: Plots, run_plots: list[Plots]) -> None:
    """With several runs, their own figures are numbered as the page has them."""
    for number, own in enumerate(run_plots, 1):
        prefix = f"run{number}_" * (len(run_plots) > 1)
        plots = plots | {prefix + name: plot for name, plot in own.items()}
    drawn = {folder / name: plot for name, plot in plots.items() if plot}
    check_outputs(
        [(path.with_suffix(suffix), FIGURE) for path in drawn]
        + [(path.with_suffix(".csv"), _data_kind(plot)) for path, plot in drawn.items()]
    )
    for path, plot in drawn.items():
        with whole_or_absent(path.with_suffix(suffix)) as draft, matplotlib.rc_context(PLOT_STYLE):
            plot.figure.savefig(draft, dpi=PRINT_DPI, metadata={"Creator": MARK})
        write_table(path.with_suffix(".csv"), [plot.data])


def _data_kind(plot: Plot) -> Kind:
    header = ",".join(plot.data.columns)
    return Kind("this figure's data", lambda path: begins_with_line(path, header))
