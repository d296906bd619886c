"""Gets a run ready, once: the model's files, the checks that need torch, and the Plan."""
