"""Loading a model with its checkpoint, labels and preprocessing."""
