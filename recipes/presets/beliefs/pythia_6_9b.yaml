# One of the paper's models, for probe and steer.
model:
  name: EleutherAI/pythia-6.9b
  device_map: auto  # over all GPUs
data:
  source: bigtom
