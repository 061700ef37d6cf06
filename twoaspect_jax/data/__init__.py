"""Annotation files, images, the prepared data set and training batches."""
