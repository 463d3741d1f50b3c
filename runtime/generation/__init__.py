"""Generates responses, with continuous batching over a paged KV cache."""
