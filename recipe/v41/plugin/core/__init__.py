"""The engine's processes: vLLM's engine core with our scheduler, and a worker for each rank."""
