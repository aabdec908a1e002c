"""What a model takes: its signature, and feeds that are read from files and checked against it."""
