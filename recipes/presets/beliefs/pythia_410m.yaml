# One of the paper's models, for probe and steer.
model:
  name: EleutherAI/pythia-410m
  device_map: auto  # over all GPUs
  dtype: float32  # it fits, and bf16 distorts the smallest Pythia
data:
  source: bigtom
