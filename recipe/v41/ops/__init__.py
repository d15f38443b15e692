"""The operations of the forward pass: one interface, a plain torch backend and a CUDA backend."""
