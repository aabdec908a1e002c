"""What is said of a model: summaries and HTML pages."""
