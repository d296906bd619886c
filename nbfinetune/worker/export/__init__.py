"""What is done with a run's result. Each function here is called in a child process of the kernel."""
