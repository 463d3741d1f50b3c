"""Reads and writes the YAML, JSON and text files that users hand us."""
