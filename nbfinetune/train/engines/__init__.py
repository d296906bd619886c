"""An engine runs the model on a step's rows, within the memory that there is."""
