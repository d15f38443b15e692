"""The memory plan: what each card and the host will hold, and whether that fits."""
