"""One module for each task that is not next-token prediction, each with `build_trainer(job)`."""
