"""Holds the parts of the search for a framework's plan."""
