"""Describes a step's samples, divides them among devices, and holds their tensors."""
