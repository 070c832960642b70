"""Transcripts that lead up to an action, and stories from which concept vectors are made."""
