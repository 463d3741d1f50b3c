"""Loads and calls the functions that a job names."""
