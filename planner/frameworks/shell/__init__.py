"""Finds the commands that a shell script would run, without running anything."""
