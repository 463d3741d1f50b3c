"""Generates with vLLM inside a worker. Nothing outside this package imports vLLM or patches it."""
