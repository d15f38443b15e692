"""How v41k's kernels are found, compiled and launched."""
