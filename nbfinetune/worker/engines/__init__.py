"""One module an engine, each with `build_trainer(job)`."""
