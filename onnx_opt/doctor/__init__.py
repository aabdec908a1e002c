"""Finds out whether this machine can run models on its GPU, and what would mend it."""
