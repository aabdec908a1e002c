"""The NumPy interpreter."""
