"""Merges, converts, uploads and registers a run's result, in a child process of the kernel."""
