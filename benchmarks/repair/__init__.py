"""How much of a shortcut's cost a repair recovers, measured with the true shortcut."""
