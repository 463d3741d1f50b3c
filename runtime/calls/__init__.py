"""The three things that a model can do in a step: generate, infer and train."""
