"""Recognises what a row means, and turns it into an example."""
