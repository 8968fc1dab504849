"""One small class per method, all called the same way."""
