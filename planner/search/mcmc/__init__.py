"""Walks from plan to plan by Metropolis-Hastings."""
