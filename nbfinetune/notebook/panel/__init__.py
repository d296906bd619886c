"""The panel: a form that starts a run."""
