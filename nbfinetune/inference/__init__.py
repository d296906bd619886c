"""Chats with, evaluates and serves a run's result, in a child process of the kernel."""
