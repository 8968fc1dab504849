"""Rendering a page with Pillow or Matplotlib."""
