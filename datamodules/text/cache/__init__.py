"""The token cache: rows that are read and tokenised once, on all cores, and memory-mapped by every rank and resume."""
