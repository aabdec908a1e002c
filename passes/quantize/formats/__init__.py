"""The number formats: the grids that weights are rounded to, and the affine maps of activations."""
