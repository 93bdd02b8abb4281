# sweep: the number of layers at several values of r. Depth 0 is MF for any r.
model: AdjNormLightGCN
param: [n_layers, r]
values: [[1, 2, 3, 4, 6, 10], [0, 0.5, 0.75, 1]]
baselines:
  - {label: MF, model: AdjNormLightGCN, n_layers: 0, r: 0.5}
out: results/adjnorm-depth
