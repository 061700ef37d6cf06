"""`python -m twoaspect_jax.main` is `twoaspect train`."""

import sys

from twoaspect_jax import commands


def main(argv: list[str] | None = None) -> None:
    commands.main(["train", *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    commands.train.restart_with_huge_pages()
    main()
