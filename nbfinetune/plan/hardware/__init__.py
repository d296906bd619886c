"""The GPUs of this machine, and where a run's ranks go."""
