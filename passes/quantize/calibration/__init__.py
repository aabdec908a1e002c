"""What calibration watches, and the summaries that it keeps."""
