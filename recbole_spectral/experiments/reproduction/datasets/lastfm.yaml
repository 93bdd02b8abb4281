# Last.fm (HetRec 2011), in the LightGCN++ split.
dataset: lastfm
benchmark_filename: [train, valid, test]
metrics: [Recall, NDCG, Nov, PRU]
topk: [20]
valid_metric: Recall@20
