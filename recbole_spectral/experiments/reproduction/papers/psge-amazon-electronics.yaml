# compare: the PSGE paper's table on Amazon Electronics. Every model is tuned with the same number of trials.
# Not run on the real data.
# AdjNormLightGCN at r = 0.5 is LightGCN, and at depth 0 it is BPR matrix factorization.
# PureSVD and SGMC keep their published popularity exponents, because tuning it is part of PSGE.
models:
  - label: BPR
    model: AdjNormLightGCN
    n_layers: 0
    reg_weight: 0.003
    space: {reg_weight: [0.0003, 0.001, 0.003, 0.01, 0.03], embedding_size: [32, 64, 128]}
  - label: LightGCN
    model: AdjNormLightGCN
    r: 0.5
    space: {reg_weight: [0.00005, 0.0001, 0.0002, 0.0005, 0.001], embedding_size: [32, 64, 128], n_layers: [1, 2, 3, 4]}
  - {model: PureSVD, beta_tilde: 0}
  - EASE
  - {model: SGMC, beta_tilde: 0.5}
  - PSGE
baseline: PSGE
tune: 8
seeds: 5
metrics: [Recall, NDCG, Nov, PRU, AveragePopularity]
topk: [5, 20]
valid_metric: NDCG@20
out: results/psge-amazon-electronics
