"""Bar charts, waterfall charts and curves."""
