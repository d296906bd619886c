"""The code that needs torch. It runs in ranks and child processes, never in the kernel."""
