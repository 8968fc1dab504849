"""Graph simplification and fast kernels. They change values only by rounding."""
