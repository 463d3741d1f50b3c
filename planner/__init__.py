"""Holds everything that needs no device: files, programs, costs, the search and reports."""

__version__ = "0.1.0"
