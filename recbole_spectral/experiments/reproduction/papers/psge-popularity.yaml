# sweep: PSGE's popularity exponent. `reproduce` passes the tuned rank, alpha and beta.
model: PSGE
param: beta_tilde
values: [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1]
metrics: [Recall, NDCG, Nov, PRU, AveragePopularity]
out: results/psge-popularity
