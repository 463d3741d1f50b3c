"""Proves a lower bound on the step time of every plan in a space."""
