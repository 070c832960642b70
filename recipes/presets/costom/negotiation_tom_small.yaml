# SmolLM2-135M on NegotiationToM, sized for two CPU cores. The settings are ours, chosen on the validation split.
cpu_bf16: true          # where the CPU has bf16; float32 takes about half as long again
model:
  anchor: 0             # the untuned model seldom makes an offer, and a bridge anchored to it makes none
  turns: 1.0            # so it learns two set phrases: to ask what the partner needs, and to offer that
data:
  source: negotiation_tom
  swap_names: true      # an epoch shows each conversation twice, under other names each time
  max_rounds: 3         # 18 questions a step in place of about 36; later rounds mostly repeat their labels
  max_new_tokens: 10    # the untrained control writes on until it is cut
trainer:
  max_epochs: 2
  limit_val_batches: 8  # the loss on 8 of the validation conversations; pass 1.0 to `validate` for all
curvature:
  every_n_steps: 0      # a whole conversation through 30 blocks, 20 to 40 times, is slow on a CPU
probes:
  every_n_steps: 400
