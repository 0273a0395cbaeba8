"""Changes to a trial's copies of values, which would not come back to the caller."""
