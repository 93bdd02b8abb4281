"""Read atomic files, split the dataset, and build the loaders of the evaluation protocol."""
