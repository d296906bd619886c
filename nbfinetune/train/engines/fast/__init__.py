"""The `fast` engine. docs/performance.md says why it is quick."""
