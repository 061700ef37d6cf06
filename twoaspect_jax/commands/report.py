"""Write one self-contained HTML page about one run or several, and its figures for a paper."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from twoaspect_jax.buckets import locate
from twoaspect_jax.commands import options
from twoaspect_jax.files import is_stream, write_text
from twoaspect_jax.outputs import Kind, check_outputs

REPORT = Kind.marked("a report", "<title>Two-Aspect report</title>")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("workdirs", nargs="+", metavar="WORKDIR")
    parser.add_argument("--out", type=options.local_path, required=True, metavar="FILE.html")
    parser.add_argument("--data", type=Path, help="the data folder, if it has moved since training")
    parser.add_argument(
        "--figures", choices=("pdf", "svg"), default="pdf", help="their format, in FILE-figures/"
    )
    options.add_precision(parser)
    options.add_code(parser)


def run(arguments: Namespace) -> None:
    from twoaspect_jax.devices import use_compilation_cache
    from twoaspect_jax.reports.figure_files import write_figures
    from twoaspect_jax.reports.page import draw_plots, render_page
    from twoaspect_jax.reports.runs import study_run

    check_outputs([(arguments.out, REPORT)], options.model_files(arguments.workdirs))
    use_compilation_cache()
    runs = [
        study_run(locate(workdir), arguments.data, arguments.precision)
        for workdir in arguments.workdirs
    ]
    plots = draw_plots(runs)
    write_text(arguments.out, render_page(runs, *plots))
    if not is_stream(arguments.out):
        folder = arguments.out.with_name(f"{arguments.out.stem}-figures")
        write_figures(folder, f".{arguments.figures}", *plots)
        print(f"Wrote {arguments.out}, and each figure with its data in {folder}.")
