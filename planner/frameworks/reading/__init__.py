"""Turns a launch script, a YAML file or a command line into a plan."""
