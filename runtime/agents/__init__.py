"""Answers an agent's turns with the user's environment or tools: tokens in, tokens out."""
