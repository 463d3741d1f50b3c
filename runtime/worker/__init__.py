"""Executes a program's instructions on one device."""
