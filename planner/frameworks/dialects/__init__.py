"""Holds each framework's keys, units and rules."""
