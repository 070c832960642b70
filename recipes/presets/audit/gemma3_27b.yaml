# The paper's model for concepts. Any subcommand takes it.
model:
  name: google/gemma-3-27b-it
  device_map: auto  # over all GPUs
