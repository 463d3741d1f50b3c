"""Starts the worker processes, carries requests to them, and explains their failures."""
