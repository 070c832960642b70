"""STRIPS planning: PDDL in, grounding, search, walks and validation, and plans as text to train on."""
