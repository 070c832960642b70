# An 8B model on one GPU. Needs the qlora extra. The settings are our choices.
model:
  name: Qwen/Qwen3-8B
  tuning: qlora                 # a quarter of the memory for frozen weights, and slower steps
  gradient_checkpointing: true  # one stored state per block, for about half as much time again
  lr: 2.0e-4
  schedule: cosine
data:
  batch_size: 4
trainer:
  accumulate_grad_batches: 4
  max_epochs: 2
