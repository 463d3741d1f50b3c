"""Finding the fastest plan that fits."""
