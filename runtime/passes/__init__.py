"""Runs inference and training: packed micro-batches through a pipeline."""
