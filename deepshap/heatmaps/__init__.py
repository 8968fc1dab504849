"""Conversion of attributions to heatmaps: channel sums, smoothing, regions and comparisons."""
