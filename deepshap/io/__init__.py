"""Decoding image and volume files. To add a file format, see `formats.py`."""
