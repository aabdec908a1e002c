"""Makes calibration feeds from what users have: arrays, photos, text and token ids."""
