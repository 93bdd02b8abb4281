# The r-AdjNorm paper on MovieLens-1M. Pass it after datasets/ml-1m.yaml and large-batch.yaml.
# reg_weight is LightGCN's best value on validation data. This learning rate needs a third of the
# epochs that 0.01 needs.
reg_weight: 0.001
learning_rate: 0.02
refit: False
