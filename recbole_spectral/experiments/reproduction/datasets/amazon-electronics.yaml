# Amazon Electronics (McAuley et al.), under the PSGE paper's protocol for MovieLens-1M.
# Not run on the real data. Create the file from the ratings, with your own column numbers:
# recbole-spectral convert Electronics.csv --dataset=amazon-electronics --user 1 --item 2 --rating 3
dataset: amazon-electronics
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
