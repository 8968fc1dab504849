"""Building the references that inputs are compared with."""
