"""What tuning changed: a model against its base, in its states, its weights and its replies."""
