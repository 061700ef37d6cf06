"""The network. Imports no data library, so it runs wherever JAX and Flax do."""
