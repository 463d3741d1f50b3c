"""The model as a worker holds it: Megatron modules, their groups, and Hugging Face weights."""
