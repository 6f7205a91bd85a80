"""`jit` and `orchestrate`: trace a function once, and run it through the orchestrator."""
