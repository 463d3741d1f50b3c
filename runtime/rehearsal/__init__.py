"""Playing a plan's real workers on meta tensors, which have shapes and no values, to check it without a GPU."""
