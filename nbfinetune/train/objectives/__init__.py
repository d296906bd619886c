"""An objective makes a loss from what an engine computes."""
