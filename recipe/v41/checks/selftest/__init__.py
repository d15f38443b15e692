"""`v41 selftest`: the kernels and the collectives on this machine, against the reference."""
