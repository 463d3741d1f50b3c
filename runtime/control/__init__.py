"""Drives the workers through a run's steps. Nothing here touches a model."""
