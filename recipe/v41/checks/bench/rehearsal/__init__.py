"""`v41 bench rehearsal`: one rank at full size, with made-up weights and routing, against its memory plan."""
