"""AutoPSGE: a spectral filter, history features and a reranker, all fitted on holdouts.

`model` is the entry point, and `components` defines what it stores in a checkpoint.

Scoring (`scoring`) has three stages:

1. The graph filter: `response`, or its approximation for large data, `local` and `neighbors`.
2. The feature groups: `history_features` and `statistics`.
3. The reranker: `reranker` and `reranker_features`.

An item without interactions is scored from its features instead: `cold_items` and `cold_item_fit`.

Fitting (`fit`) maximizes a smooth NDCG (`objective`) for each stage in turn: `response_fit`,
`feature_selection` and `reranker`.

All modules use these symbols and terms:

- R is the binary user-item matrix, and a pair is one of its stored entries. d_i is the degree of
  item i, and D_U and D_I are the diagonal matrices of the user and item degrees.
- R~ = D_U^-alpha R D_I^-beta is the normalized matrix, and G = R~^T R~ is its Gram matrix.
- A band is a range of consecutive singular vectors of R~.
- The response is the vector of the filter's coefficients.
- A hit is a candidate item that the user has in the held-out rows.
"""
