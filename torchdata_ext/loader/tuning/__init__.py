"""`num_workers="auto"`: a policy without I/O, and the tuner that measures for it and carries it out."""
