"""Finds the user's files, and reads their rows."""
