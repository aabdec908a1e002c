"""The methods that choose numbers: ranges, channel scales and rounding."""
