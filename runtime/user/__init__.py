"""Loads and calls the functions that a job names, in this process or in a child."""
