"""Build, train, resume and refit a model under a RecBole trainer."""
