"""What reinforcement learning from a reward needs, whichever the algorithm."""
