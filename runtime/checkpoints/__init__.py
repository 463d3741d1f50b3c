"""Saves the trained models' state by logical tensor, so that any layout can continue from it."""
