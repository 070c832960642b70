cpu_bf16: true
model: {lr: 0.004}
