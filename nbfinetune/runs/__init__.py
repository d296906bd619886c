"""The run folder: its paths, events, checkpoints and status."""
