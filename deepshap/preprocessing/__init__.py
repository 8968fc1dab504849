"""Converting a decoded image to a model input."""
