# sweep: SGL's novelty with r-AdjNorm, and with a larger weight on the self-supervised loss.
model: AdjNormSGL
param: r
r: 0.5
ssl_tau: 0.2
ssl_weight: 0.1
curves:
  - {label: SGL with r-AdjNorm, values: [0.5, 0.75, 1]}
  - {label: SGL, param: ssl_weight, values: [0.1, 0.5]}
out: results/adjnorm-sgl
