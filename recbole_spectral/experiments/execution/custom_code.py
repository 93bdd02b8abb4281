"""Send user-defined models and metrics to workers that may not have their source files."""

from dataclasses import dataclass, fields
from typing import Any, Self

import cloudpickle
from recbole.config import Config
from recbole.evaluator import metrics_dict

from recbole_spectral.config.class_references import list_custom_bases
from recbole_spectral.config.keys import CUSTOM_KEYS, collect_custom_keys
from recbole_spectral.config.registry import MODEL_SPECS, ModelSpec, Origin
from recbole_spectral.recbole_plugin.config.building import find_model_spec
from recbole_spectral.recbole_plugin.evaluation.metrics import register_metric
from recbole_spectral.runtime.code_fingerprint import compute_class_fingerprint
from recbole_spectral.runtime.pickling import pickle_with_local_code


@dataclass(frozen=True)
class CustomCode:
    """The user-defined classes of a job, and the fingerprints of its model and metric code.

    Attributes:
        model_fingerprint: The fingerprint of the model class.
        metric_fingerprints: The fingerprint of each metric class by lowercase name, in the order
            of the config key `metrics`.
        model: The registry entry of the model, if it is user-defined.
        metrics: The user-defined metric classes.
        keys: The names of the config keys that each user-defined class reads, by class name.
    """

    model_fingerprint: str
    metric_fingerprints: dict[str, str]
    model: ModelSpec | None
    metrics: tuple[type, ...]
    keys: dict[str, set[str]]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Collect the code that a run with `config` uses."""
        spec = find_model_spec(config)
        model = spec if spec and spec.origin is Origin.USER_DEFINED else None
        metric_classes = {name.lower(): metrics_dict[name.lower()] for name in config["metrics"]}
        return cls(
            compute_class_fingerprint(config.model_class),
            {name: compute_class_fingerprint(metric) for name, metric in metric_classes.items()},
            model,
            tuple(filter(list_custom_bases, metric_classes.values())),
            collect_custom_keys(),
        )

    def register(self) -> None:
        """Register the classes and their keys in this process."""
        if self.model:
            MODEL_SPECS[self.model.name] = self.model
        for metric in self.metrics:
            register_metric(metric)
        CUSTOM_KEYS.update(self.keys)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle user-defined classes by value."""
        values = tuple(getattr(self, field.name) for field in fields(self))
        dumps = pickle_with_local_code if self.model or self.metrics else cloudpickle.dumps
        return _load_custom_code, (dumps(values),)


def _load_custom_code(payload: bytes) -> CustomCode:
    return CustomCode(*cloudpickle.loads(payload))
