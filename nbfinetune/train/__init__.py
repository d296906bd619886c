"""One training loop, over an objective, an engine and a strategy."""
