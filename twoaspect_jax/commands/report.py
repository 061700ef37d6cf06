"""Write one self-contained HTML page about one run or several."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from twoaspect_jax.buckets import locate
from twoaspect_jax.commands import options
from twoaspect_jax.files import write_text
from twoaspect_jax.outputs import Kind, check_outputs

REPORT = Kind.marked("a report", "<title>Two-Aspect report</title>")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("workdirs", nargs="+", metavar="WORKDIR")
    parser.add_argument("--out", type=options.local_path, required=True, metavar="FILE.html")
    parser.add_argument("--data", type=Path, help="the data folder, if it has moved since training")
    options.add_precision(parser)
    options.add_code(parser)


def run(arguments: Namespace) -> None:
    from twoaspect_jax.devices import use_compilation_cache
    from twoaspect_jax.reports.page import render_page
    from twoaspect_jax.reports.runs import study_run

    check_outputs([(arguments.out, REPORT)], options.model_files(arguments.workdirs))
    use_compilation_cache()
    runs = [
        study_run(locate(workdir), arguments.data, arguments.precision)
        for workdir in arguments.workdirs
    ]
    write_text(arguments.out, render_page(runs))
    print(f"Wrote {arguments.out}.")
