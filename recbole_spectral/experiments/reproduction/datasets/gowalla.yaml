# Gowalla (SNAP), in the standard NGCF / LightGCN split.
# Create the files with: recbole-spectral convert train.txt test.txt --dataset=gowalla
dataset: gowalla
benchmark_filename: [train, test]
metrics: [Recall, NDCG, Nov, PRU]
topk: [20]
valid_metric: Recall@20
