# One of the paper's models, for probe and steer.
model:
  name: meta-llama/Llama-2-70b-chat-hf
  device_map: auto  # over all GPUs
data:
  source: bigtom
