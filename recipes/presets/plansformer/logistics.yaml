# A model from scratch for Logistics problems of up to 7 packages, which it delivers in turn. The settings are ours.
cpu_bf16: true            # where the CPU has bf16
model:
  lr: 0.005
  weight_decay: 0.05
data:
  source: logistics
  plans: satisficing
  canonical_names: true
  state_cot: short
  sizes: [1, 2, 3, 4, 5, 6, 7, 7]
  ood_sizes: [10]
  max_cities: 3
  max_airplanes: 3
  counts: [96000, 100, 100, 100]
  max_states: 200         # blind search cannot finish at these sizes
  time_limit: 1           # for each valid test plan's optimum, and LAMA's plan
  max_new_tokens: 1200
probes:
  every_n_steps: 0
checkpoint:
  every_n_steps: 1000
