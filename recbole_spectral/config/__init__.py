"""Config keys, their validation, and the model registry.

No module here imports torch or RecBole, so a command reports an invalid flag immediately.
"""
