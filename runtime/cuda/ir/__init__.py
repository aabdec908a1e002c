"""Plain data: sizes, expressions, buffers, launches, programs and targets."""
