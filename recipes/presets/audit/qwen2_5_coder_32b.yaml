# The paper's model for disposition. Any subcommand takes it.
model:
  name: Qwen/Qwen2.5-Coder-32B-Instruct
  device_map: auto  # over all GPUs
layer: 24
