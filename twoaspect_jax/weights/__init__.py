"""Weights on disk: model folders, checkpoints and PyTorch files."""
