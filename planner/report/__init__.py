"""Views of plans and timelines."""
