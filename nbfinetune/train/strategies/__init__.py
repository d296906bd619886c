"""A strategy keeps weights, gradients and optimizer state on the ranks, and saves them."""
