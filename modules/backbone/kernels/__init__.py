"""Faster or more precise versions of layers, which give the numbers of the plain ones."""
