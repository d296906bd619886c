"""Keeps tokenised rows on disk."""
