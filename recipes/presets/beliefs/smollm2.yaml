# For probe or study on a CPU: three sizes of one family, base and instruction-tuned.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16   # slow on a CPU without it, where float32 needs 8 GB for the largest
data:
  source: bigtom
compare:
  - HuggingFaceTB/SmolLM2-135M
  - HuggingFaceTB/SmolLM2-360M
  - HuggingFaceTB/SmolLM2-360M-Instruct
  - HuggingFaceTB/SmolLM2-1.7B-Instruct
