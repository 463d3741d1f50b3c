"""Orders the tasks of fused pipelines by annealing. Importing its modules loads numba."""
