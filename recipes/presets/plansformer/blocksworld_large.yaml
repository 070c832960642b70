# A model from scratch for Blocksworld problems of up to 15 blocks, taught by GN1. The settings are ours.
cpu_bf16: true            # where the CPU has bf16
model:
  lr: 0.005
  weight_decay: 0.05
data:
  plans: satisficing
  canonical_names: true
  sizes: [4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]
  ood_sizes: [20]
  counts: [100000, 100, 100, 100]
  max_states: 200         # blind search cannot finish at these sizes
  time_limit: 1           # for each valid test plan's optimum, and LAMA's plan
  max_new_tokens: 400
probes:
  every_n_steps: 0
checkpoint:
  every_n_steps: 1000
