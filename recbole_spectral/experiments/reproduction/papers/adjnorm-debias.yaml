# sweep: r-AdjNorm and the six debiasing baselines, each matched to MF's validation novelty.
# A bisection runs four of a method's 15 strengths. For LR-GCCF, add --model AdjNormLRGCCF
model: AdjNormLightGCN
param: debias_strength
r: 0.5
curves:
  - label: r-AdjNorm
    param: r
    values: [0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1, 1.1, 1.2, 1.3, 1.4, 1.5]
  - label: NS
    debias: ns
    values: [0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.85, 1]
  - label: Reg
    debias: reg
    values: [0.0003, 0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 1]
  - label: PPNW
    debias: ppnw
    values: [0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1, 1.2, 1.4, 1.6, 2, 2.5, 3]
  - label: PC
    debias: pc
    values: [1.0e-5, 3.0e-5, 0.0001, 0.0002, 0.0004, 0.0007, 0.001, 0.002, 0.004, 0.007, 0.01, 0.02, 0.04, 0.1, 0.3]
  - label: DegDrop
    debias: degdrop
    values: [0.03, 0.06, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9]
  - label: MACR
    debias: macr
    values: [1, 1.5, 2, 3, 4, 5, 7, 9, 12, 16, 20, 26, 34, 45, 60]
baselines:
  - {label: MF, model: AdjNormLightGCN, n_layers: 0}
match_novelty: MF
bisect: True
out: results/adjnorm-debias
