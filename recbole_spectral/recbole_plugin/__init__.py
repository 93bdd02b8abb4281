"""The integration with RecBole. Importing this package applies all patches."""

from importlib import import_module

# RecBole cannot run without the first two modules. The order of the others is arbitrary.
_PATCH_MODULES = (
    "compat.imports",
    "compat.libraries",
    "compat.recbole_1_2_0",
    "fixes.caches",
    "fixes.devices",
    "fixes.metrics",
    "fixes.pop",
    "fixes.timestamps",
    "fixes.training",
    "fixes.tuning",
    "fixes.value_filters",
    "acceleration.baselines.graphs",
    "acceleration.baselines.item_based",
    "acceleration.baselines.multivae",
    "acceleration.datasets",
    "acceleration.metrics",
    "acceleration.startup",
    "config.parsing",
    "data.atomic_files",
    "data.labels",
    "data.loaders",
    "data.negatives",
    "data.preparation",
    "data.sequences",
    "training.refit",
    "training.tensorboard",
    "evaluation.collection",
    "checkpoint.saving",
    "registry",
)

for _module in _PATCH_MODULES:
    import_module(f"{__name__}.{_module}")
