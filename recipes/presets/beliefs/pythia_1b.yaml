# One of the paper's models, for probe and steer.
model:
  name: EleutherAI/pythia-1b
  device_map: auto  # over all GPUs
data:
  source: bigtom
