"""Understands the keys of verl and TRL in a job."""
