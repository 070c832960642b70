# SmolLM2-135M on the built-in twins and BigToM's stories, for two CPU cores. It also learns which turn fits the partner.
# The settings are ours.
model:
  turns: 0.1            # questions alone do not teach what to say. At 1 it speaks in set phrases
data:
  source: builtin+bigtom
  builtin_sizes: [320, 48, 120]
