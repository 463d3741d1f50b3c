"""Prices a whole step, by following its program on every device."""
