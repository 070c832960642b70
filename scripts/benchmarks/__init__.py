"""One module for each benchmark, and the references that they are timed against."""
