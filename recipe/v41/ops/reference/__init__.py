"""The plain torch backend: the oracle for the kernels, and the CPU path."""
