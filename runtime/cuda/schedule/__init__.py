"""The candidates for each kernel, and the choice among them for each range of sizes."""
