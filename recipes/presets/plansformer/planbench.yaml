# A model from scratch for PlanBench's Blocksworld, on generated problems alone. The settings are ours.
cpu_bf16: true          # where the CPU has bf16; float32 takes about twice as long
model:
  lr: 0.005
  weight_decay: 0.05
data:
  sizes: [3, 4, 4, 5, 5, 5, 5, 5]
  counts: [168000, 200, 200, 100]
  batch_size: 32
checkpoint:
  every_n_steps: 1000
