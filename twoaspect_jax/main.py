"""Trains and validates a model. The same command resumes a run that was stopped."""

import argparse
import json
import logging
from pathlib import Path

from twoaspect_jax.config import add_override_flags, load_config, overrides_from, shipped_configs
from twoaspect_jax.errors import command_line


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m twoaspect_jax.main",
        usage="%(prog)s --config CONFIG [--workdir DIR] [--config.SETTING=VALUE ...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", required=True, help=f"a file, or {', '.join(shipped_configs())}"
    )
    parser.add_argument(
        "--workdir", metavar="DIR", help="a folder or a gs:// address for the run (runs/CONFIG)"
    )
    cluster = parser.add_argument_group("several hosts (see docs/scaling.md)")
    cluster.add_argument("--distributed", action="store_true", help="under Slurm or on a TPU pod")
    cluster.add_argument("--coordinator", metavar="ADDRESS:PORT", help="of host 0, anywhere else")
    cluster.add_argument("--hosts", type=int, help="how many, with --coordinator")
    cluster.add_argument("--host", type=int, help="this one's number from 0, with --coordinator")
    add_override_flags(parser)
    arguments = parser.parse_args(argv)
    if (
        len({value is None for value in (arguments.coordinator, arguments.hosts, arguments.host)})
        > 1
    ):
        parser.error("--coordinator, --hosts and --host go together")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse(argv)
    with command_line():
        config = load_config(arguments.config, overrides_from(arguments))

        # JAX loads only once the flags are good.
        from twoaspect_jax.devices import use_compilation_cache
        from twoaspect_jax.training import cluster, hosts
        from twoaspect_jax.training.loop import train_and_evaluate

        if arguments.distributed or arguments.coordinator:
            cluster.connect(arguments.coordinator, arguments.hosts, arguments.host)
        else:
            use_compilation_cache()
        if not hosts.is_leader():
            logging.getLogger("twoaspect_jax").setLevel(logging.ERROR)
        workdir = arguments.workdir or Path("runs", Path(arguments.config).stem)
        summary = train_and_evaluate(config, workdir)
        if hosts.is_leader():
            figures = {
                name: value for name, value in summary.items() if not isinstance(value, dict)
            }
            print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
