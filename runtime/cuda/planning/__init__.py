"""Makes a program of a stage: its launches, their streams and their memory."""
