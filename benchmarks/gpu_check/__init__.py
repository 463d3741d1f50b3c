"""Checks the GPU path on this machine's GPU: its results, its memory and its speed. It needs no network."""
