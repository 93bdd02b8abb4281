# sweep: the L2 weight of each backbone at r = 0.5. `reproduce` selects it on validation data, and
# passes it to all other experiments. SGL has the keys of its paper.
model: AdjNormLightGCN
param: reg_weight
r: 0.5
curves:
  - {label: MF, n_layers: 0, values: [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03]}
  - {label: LightGCN, values: [0.00005, 0.0001, 0.0002, 0.0005, 0.001]}
  - {label: LR-GCCF, model: AdjNormLRGCCF, values: [0.001, 0.003, 0.01]}
  - {label: SGL, model: AdjNormSGL, ssl_tau: 0.2, ssl_weight: 0.1, values: [0.001, 0.003, 0.01]}
out: results/adjnorm-regularization
