"""Does a probe predict an action, or only recognise the situation? The tests, and the rules for a verdict."""
