"""Defines the types of jobs and plans, and their checks."""
