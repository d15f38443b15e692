"""The table of op cases, and the harnesses that check and time a backend with it."""
