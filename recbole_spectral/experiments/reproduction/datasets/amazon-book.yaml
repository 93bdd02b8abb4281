# Amazon-Book (McAuley et al.), in the standard LightGCN split. Not run on the real data.
# Create the files with: recbole-spectral convert train.txt test.txt --dataset=amazon-book
dataset: amazon-book
benchmark_filename: [train, test]
metrics: [Recall, NDCG, Nov, PRU]
topk: [20]
valid_metric: Recall@20
