"""Beliefs in stories: probing for them, and steering a model towards right answers on them with CAA and ITI."""
