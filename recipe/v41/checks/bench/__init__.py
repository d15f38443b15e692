"""`v41 bench`: a module or a package for each benchmark."""
