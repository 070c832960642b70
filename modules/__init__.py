"""LightningModules, and the torch that they are made of."""
