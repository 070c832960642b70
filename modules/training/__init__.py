"""The loss contract, the tuner that every trained module builds on, and its optimisers."""
