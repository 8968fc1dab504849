"""Runs over a data set: explaining each image, searching for shortcuts, and the report."""
