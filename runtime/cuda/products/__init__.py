"""Matrix products, convolutions and attention: the ways to compute each, with what follows fused in."""
