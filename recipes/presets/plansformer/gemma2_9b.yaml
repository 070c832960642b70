# The paper's model, with LoRA on 3 to 5 blocks as reported second-hand. Needs a GPU. The other settings are our choices.
model:
  name: google/gemma-2-9b-it
  gradient_checkpointing: true  # one stored state per block, for about half as much time again
  lr: 2.0e-4
data:
  plans: random_walk_pp         # the paper's best
  counts: [20000, 200, 500, 200]
  batch_size: 8
trainer:
  accumulate_grad_batches: 4
probes:
  every_n_steps: 200
