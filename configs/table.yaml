# compare: bundled models and RecBole's baselines, each tuned with the same number of trials.
datasets:
  - ml-100k
  - steam-hours
  # It has four times the rows, so 21 epochs are more steps than 60 on the other datasets.
  - {dataset: online-retail, eval_args: {order: TO, group_by: none}, epochs: 21}
models:
  - {model: AutoPSGE, beta_tilde: null}  # An explicit null excludes the key from the search.
  - PSGE
  - MostPop
  - ItemKNN
  - {model: BPR, train_batch_size: 8192}
  - {model: LightGCN, train_batch_size: 8192}
  - EASE
tune: 8
epochs: 60
eval_step: 3
stopping_step: 3
metrics: [NDCG, Nov]
topk: [20]
valid_metric: NDCG@20
out: results/table
