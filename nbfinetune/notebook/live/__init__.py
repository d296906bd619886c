"""The views of runs: live charts, and the still picture that a saved notebook keeps."""
