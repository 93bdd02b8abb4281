# compare: accuracy and popularity bias of the backbones without debiasing, at r = 0.5.
r: 0.5
models:
  - {label: MF, model: AdjNormLightGCN, n_layers: 0}
  - {label: LightGCN, model: AdjNormLightGCN}
  - {label: LR-GCCF, model: AdjNormLRGCCF}
  - {label: SGL, model: AdjNormSGL, ssl_tau: 0.2, ssl_weight: 0.1}
baseline: MF
seeds: 3
out: results/adjnorm-backbones
