"""Per-image records, their store, and the measures computed from them."""
