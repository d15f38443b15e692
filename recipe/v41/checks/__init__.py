"""What a user runs to learn whether v41 is right on this machine, and how fast."""
