"""Records the scheduler's transitions, and replays them from a file. Nothing here imports JAX."""
