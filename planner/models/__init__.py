"""Describes a model to the planner: its shape, its family and the kinds of its layers."""
