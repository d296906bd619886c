"""Starting work outside the kernel: an attempt's supervisor, the MLflow follower, a function in a child."""
