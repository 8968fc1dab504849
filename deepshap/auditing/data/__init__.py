"""The samples of an audit, their ground truth and their annotations."""
