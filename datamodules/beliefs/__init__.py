"""Stories in which someone does or does not notice a change: BigToM's, and built-in ones."""
