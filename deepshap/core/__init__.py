"""The result and its file, targets, what outputs mean, filters and errors."""
