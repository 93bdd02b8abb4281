# compare: two settings under both trainers, to show that no conclusion depends on the trainer.
models:
  - {label: "full-batch, r=0.5", model: AdjNormLightGCN, r: 0.5}
  - {label: "full-batch, r=1", model: AdjNormLightGCN, r: 1}
  - &mini_batch
    label: "mini-batch, r=0.5"
    model: AdjNormLightGCN
    r: 0.5
    train_mode: mini_batch
    train_batch_size: 32768
    learning_rate: 0.004
    epochs: 1500
    eval_step: 20
    stopping_step: 4
  - {<<: *mini_batch, label: "mini-batch, r=1", r: 1}
baseline: "full-batch, r=0.5"
out: results/adjnorm-trainers
