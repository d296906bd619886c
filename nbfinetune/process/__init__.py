"""The entry points of child processes, and what ties each to its parent."""
