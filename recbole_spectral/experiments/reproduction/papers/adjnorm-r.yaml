# sweep: r-AdjNorm's exponent. Higher values increase novelty.
model: AdjNormLightGCN
param: r
values: [-0.5, -0.25, 0, 0.25, 0.5, 0.75, 1, 1.25, 1.5]
out: results/adjnorm-r
