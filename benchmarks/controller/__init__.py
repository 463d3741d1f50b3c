"""Measures the controller on a large cluster, whose workers are stubs."""
