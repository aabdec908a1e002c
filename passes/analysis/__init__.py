"""Facts about a graph's values, which several passes share."""
