"""Hides what differs between a CUDA device and a CPU process."""
