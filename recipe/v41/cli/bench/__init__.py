"""`v41 bench`: a module for each of its commands."""
