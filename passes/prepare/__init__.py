"""What is done to a model only so that it can run."""
