"""Runs the user's reward functions, tools and environments, in processes of their own."""
