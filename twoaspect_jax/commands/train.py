"""Train and validate a model. The same command resumes a run that was stopped."""

import json
import logging
from argparse import ArgumentParser
from pathlib import Path


def main(argv: list[str]) -> None:
    """It parses its own flags, which depend on the config."""
    from twoaspect_jax.commands.setting_flags import parse_with_config

    parser = make_parser()
    arguments, config = parse_with_config(parser, argv)
    cluster_flags = arguments.coordinator, arguments.hosts, arguments.host
    if 0 < cluster_flags.count(None) < len(cluster_flags):
        parser.error("--coordinator, --hosts and --host go together")

    # JAX loads only once the flags are good.
    from twoaspect_jax.devices import use_compilation_cache
    from twoaspect_jax.training import cluster, hosts
    from twoaspect_jax.training.loop import train_and_evaluate

    if arguments.distributed or arguments.coordinator:
        cluster.connect(*cluster_flags)
    else:
        use_compilation_cache()
    if not hosts.is_leader():
        logging.getLogger("twoaspect_jax").setLevel(logging.ERROR)
    workdir = arguments.workdir or Path("runs", Path(arguments.config).stem)
    summary = train_and_evaluate(config, workdir)
    if hosts.is_leader():
        figures = {name: value for name, value in summary.items() if not isinstance(value, dict)}
        print(json.dumps(figures, indent=2))


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "twoaspect train",
        usage="%(prog)s --config CONFIG [--workdir DIR] [--config.SETTING=VALUE ...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--workdir", metavar="DIR", help="a folder or a gs:// address for the run (runs/CONFIG)"
    )
    cluster = parser.add_argument_group("several hosts (see docs/scaling.md)")
    cluster.add_argument("--distributed", action="store_true", help="under Slurm or on a TPU pod")
    cluster.add_argument("--coordinator", metavar="ADDRESS:PORT", help="of host 0, anywhere else")
    cluster.add_argument("--hosts", type=int, help="how many, with --coordinator")
    cluster.add_argument("--host", type=int, help="this one's number from 0, with --coordinator")
    return parser
