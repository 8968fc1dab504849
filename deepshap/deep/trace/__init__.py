"""The model as a graph of operator calls."""
