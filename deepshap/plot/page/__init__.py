"""The content and the layout of a figure, independent of the library that draws it."""
