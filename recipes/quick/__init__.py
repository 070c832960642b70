"""Answering `--help` and a mistyped flag before PyTorch and Lightning are imported. Nothing here may import them."""
