# For the r-AdjNorm models. Propagation dominates a step at any batch size, so training converges
# several times faster with 16 times LightGCN's batch size of 2048 and sqrt(16) times its learning
# rate of 0.001.
train_batch_size: 32768
learning_rate: 0.004
epochs: 1000
eval_step: 10
stopping_step: 4
