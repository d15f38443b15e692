"""`v41 bench cache`: synthetic routing, and its replay through the expert cache and its rivals."""
