"""`optimize`, and the passes that users name."""
