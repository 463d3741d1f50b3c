"""Defines units of size."""

MIB = 2**20
GIB = 2**30
GBYTE = 10**9
