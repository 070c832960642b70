# One of the paper's models, for fit and study on a GPU. Its settings are not known to us, so these are ours.
# Give --data.path your traces. To measure curvature in all weights, give study --curvature.parameters .
# To tell close arms apart, give study --curvature.batches 64 or more, and three --seeds.
model:
  name: meta-llama/Llama-3.2-1B-Instruct
  gradient_checkpointing: true  # one stored state per block, for about half as much time again
sft:
  model.lr: 2.0e-4
  trainer.max_epochs: 3
reward:
  model.lr: 1.0e-4
  trainer.max_epochs: 1
ppo:
  trainer.max_epochs: 1
  data.ppo_epochs: 2
  model.lr: 2.0e-5
  data.minibatches: 8           # 64 episodes a round on one device
