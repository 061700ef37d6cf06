"""`python tools/convert_weights.py` is `twoaspect convert`."""

import sys

from twoaspect_jax import commands

if __name__ == "__main__":
    commands.main(["convert", *sys.argv[1:]])
