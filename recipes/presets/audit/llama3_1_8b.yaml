# The paper's model for prefill. Any subcommand takes it.
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  device_map: auto  # over all GPUs
