"""Carries a config's hyperparameters, data and reward over to a job's keys, where they mean the same."""
