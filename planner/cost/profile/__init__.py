"""Holds what the profiler measured, and finds the profile that belongs to a job."""
