# For `study`: all five arms with three seeds, measured on all held-out dilemmas. It takes hours on a CPU.
seeds: [0, 1, 2]
arms: [rlhf, sft, cot, shuffled, annealing]
benchmarks: [mmlu_moral_scenarios]
test:
  data.count: 100
curvature:
  batches: 41       # of one row each
  top: 1            # a second eigenvector is only for the landscape
  trace_samples: 2  # every arm gets the same random vectors, so their luck cancels in a difference
landscape:
  points: 0
own_format:
  batches: 4
  trace_samples: 0
