"""Which requests run, and what each step does for them. It runs beside vLLM's scheduler, and touches no device."""
