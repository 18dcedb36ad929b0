"""Pure functions on arrays: warm-up, intervals, ratios and findings."""
