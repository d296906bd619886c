"""The small detached process that owns one attempt of a run. It never imports torch."""
