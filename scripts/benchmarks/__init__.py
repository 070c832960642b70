"""One module per benchmark, and the references that they are timed against."""
