"""Improves the best plan by fusing trainers and migrating the tail of generation."""
