# MovieLens-1M (GroupLens) as in the PSGE paper: ratings of at least 4, the 10-core, and a refit.
# Create the file with: recbole-spectral convert ratings.dat --dataset=ml-1m
dataset: ml-1m
load_col:
  inter: [user_id, item_id, rating]
val_interval:
  rating: "[4,inf)"
user_inter_num_interval: "[10,inf)"
item_inter_num_interval: "[10,inf)"
refit: True
metrics: [Recall, NDCG, Nov, PRU]
topk: [20]
valid_metric: NDCG@20
