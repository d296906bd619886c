"""Loads a model and its adapter, to train it or to use what a run has trained."""
