"""Writes a run's folder: its metrics, rollouts, trace and saved models."""
