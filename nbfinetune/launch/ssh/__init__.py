"""`compute.host`: the run is an ordinary one on that host, and the folder here is its mirror."""
