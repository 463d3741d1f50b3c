"""Builds the model as a worker holds it, from Megatron modules, their groups, and Hugging Face weights."""
