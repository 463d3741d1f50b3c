"""Prices a call under a layout: its time, and the memory that it needs."""
