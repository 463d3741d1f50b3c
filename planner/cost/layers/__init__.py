"""Prices one rank's layers from their kernels, corrected by a profile where there is one."""
