"""`python -m twoaspect_jax` is `twoaspect`."""

from twoaspect_jax.commands import launch

launch()
