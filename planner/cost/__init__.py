"""Predicted time and memory: of a layer, of a call, of a program."""
