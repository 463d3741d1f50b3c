"""The annealer that orders the tasks of fused pipelines. Importing its modules loads numba."""
