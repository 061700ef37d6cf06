"""`python -m twoaspect_jax.main` is `twoaspect train`."""

import sys

from twoaspect_jax import commands
from twoaspect_jax.memory import restart_with_huge_pages


def main(argv: list[str] | None = None) -> None:
    commands.main(["train", *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    restart_with_huge_pages()
    main()
