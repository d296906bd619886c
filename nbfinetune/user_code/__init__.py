"""A rank that runs the user's own code."""
