# SmolLM2-135M on the built-in twins and BigToM's stories, for two CPU cores. The settings are ours.
model:
  turns: 0.1            # as by default. At 1 it speaks in set phrases
data:
  source: builtin+bigtom
  builtin_sizes: [480, 48, 120]
