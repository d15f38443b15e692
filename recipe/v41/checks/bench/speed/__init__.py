"""`v41 bench speed`, which measures one rank against the targets, and `v41 bench project`, which estimates from it."""
