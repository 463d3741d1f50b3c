"""Checks a plan without a GPU, by playing its real workers on meta tensors, which have shapes and no values."""
