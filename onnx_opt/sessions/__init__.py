"""Running a model: `Session`, and operators of your own."""
