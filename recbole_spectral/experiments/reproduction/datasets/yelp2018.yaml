# Yelp2018 (Yelp), in the standard LightGCN split.
# Create the files with: recbole-spectral convert train.txt test.txt --dataset=yelp2018
dataset: yelp2018
benchmark_filename: [train, test]
metrics: [Recall, NDCG, Nov, PRU]
topk: [20]
valid_metric: Recall@20
