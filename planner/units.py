"""Defines units of size and time."""

MIB = 2**20
GIB = 2**30
GBYTE = 10**9
HOUR_S = 3600
