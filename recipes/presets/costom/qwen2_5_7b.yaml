# The paper's set-up, as reported second-hand. Needs a GPU and the qlora extra.
model:
  name: Qwen/Qwen2.5-7B-Instruct
  read_layer: 2                 # our choice, within the layers 0 to 3 that the paper favours
  write_layer: 0
  anchor: 0                     # the paper's loss
  tuning: qlora                 # a quarter of the memory for frozen weights, and slower steps
  gradient_checkpointing: true  # one stored state per block, for about half as much time again
  lora_rank: 16
  lora_alpha: 32
  optimizer: adamw              # our choice
  lr: 1.0e-4
data:
  source: negotiation_tom
  batch_size: 2                 # our choice: about 70 questions a step
trainer:
  max_epochs: 10
checkpoint:
  patience: 3
  export: best
curvature:
  every_n_steps: 0      # each of its products is a pass in float32 through the whole decoder
probes:
  every_n_steps: 400
