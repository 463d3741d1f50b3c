"""Predicts the time and the memory of a layer, of a call and of a program."""
