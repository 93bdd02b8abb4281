"""Validate the caches of `save_dataset` and `save_dataloaders`.

RecBole unpickles any file at the cache path, even if caching is off, and compares only a few config
keys. It thus returns stale data after an input file has changed. These patches load a cache only if
it is requested and trusted, and use it only if its fingerprint matches the input.
"""

import logging
import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import recbole
from recbole.config import Config
from recbole.data import utils
from recbole.data.dataloader import AbstractDataLoader
from recbole.data.dataset import Dataset
from recbole.data.transform import construct_transform

from recbole_spectral.checkpoint import pickles
from recbole_spectral.config.recbole_files import read_source_keys
from recbole_spectral.errors import SpectralError
from recbole_spectral.io.atomic_writes import atomic_write
from recbole_spectral.io.fingerprint import compute_fingerprint, compute_package_fingerprint
from recbole_spectral.recbole_plugin.data.fingerprints import (
    compute_data_fingerprint,
    get_dataset_class,
)
from recbole_spectral.recbole_plugin.data.item_features import should_add_cold_items
from recbole_spectral.recbole_plugin.patching import AnyCallable, patch

logger = logging.getLogger(__name__)
# The config keys that the loaders' fingerprint omits: those that RecBole's batch transforms add to
# the config, and those that enable or locate a cache.
_IGNORED_LOADER_KEYS = re.compile(r"[A-Z_]*(SEQ|SEQ_LEN|ITEMS|INDEX)|save_.*|.*_(path|dir)")


def _read_cache(config: Config, explicit_path: str | None, default_path: Path) -> Any:
    """Return the content of a cache file, or None if it is missing, unreadable or untrusted.

    Raises:
        SpectralError: The file at `explicit_path` is untrusted.
    """
    path = Path(explicit_path or default_path)
    if not path.is_file():
        return None
    if not (config["trust_pickle"] is True or pickles.is_trusted(path)):
        message = f"{path} is a pickle that this process did not write; {pickles.TRUST_HINT}"
        if explicit_path:
            raise SpectralError(message)
        logger.warning("%s. The cache is ignored", message)
        return None
    try:
        return pickle.loads(path.read_bytes())
    except (pickle.UnpicklingError, EOFError, ImportError, AttributeError):
        logger.warning("the cache %s is corrupt or outdated, and is ignored", path)
        return None


def _write_cache(content: object, path: Path) -> None:
    with atomic_write(path) as file:
        pickle.dump(content, file)
    pickles.trust_file(path)


def _build_dataset_path(config: Config, dataset_class: type[Dataset]) -> Path:
    return Path(config["checkpoint_dir"], f"{config['dataset']}-{dataset_class.__name__}.pth")


def _build_loaders_path(config: Config) -> Path:
    name = f"{config['dataset']}-for-{config['model']}-dataloader.pth"
    return Path(config["checkpoint_dir"], name)


def _compute_dataset_fingerprint(config: Config) -> str:
    code_versions = compute_package_fingerprint(), recbole.__version__
    return compute_fingerprint(
        code_versions, compute_data_fingerprint(config), should_add_cold_items(config)
    )


def _compute_loaders_fingerprint(config: Config) -> str:
    """Hash the dataset's input and every key that RecBole's data package or a loader reads."""
    keys = sorted(
        key for key in read_source_keys("data/**/*.py") if not _IGNORED_LOADER_KEYS.fullmatch(key)
    )
    values = [config[key] for key in (*keys, "mask_history")]
    return compute_fingerprint(_compute_dataset_fingerprint(config), values)


@patch(utils, "create_dataset")
def _load_or_create_dataset(_original: AnyCallable, config: Config) -> Dataset:
    """Return the cached dataset if it is valid, and otherwise read the atomic files."""
    dataset_class = get_dataset_class(config)
    explicit_path = config["dataset_save_path"]
    fingerprint = None
    if config["save_dataset"] or explicit_path:
        fingerprint = _compute_dataset_fingerprint(config)
        cached = _read_cache(config, explicit_path, _build_dataset_path(config, dataset_class))
        if type(cached) is dataset_class and vars(cached).get("cache_fingerprint") == fingerprint:
            cached.config = config  # Keys outside the fingerprint, such as eval_args, can differ.
            return cached
    dataset = dataset_class(config)
    dataset.cache_fingerprint = fingerprint
    if config["save_dataset"]:
        dataset.save()
    return dataset


@patch(Dataset, "save")
def _save_dataset_cache(_original: AnyCallable, dataset: Dataset) -> None:
    """Write RecBole's file atomically, and mark it as trusted in this process."""
    _write_cache(dataset, _build_dataset_path(dataset.config, type(dataset)))


@patch(utils, "save_split_dataloaders")
def _save_loaders_cache(
    _original: AnyCallable, config: Config, dataloaders: Iterable[AbstractDataLoader]
) -> None:
    """Write the loaders atomically, with the fingerprint of their input."""
    content = {"fingerprint": _compute_loaders_fingerprint(config), "loaders": tuple(dataloaders)}
    _write_cache(content, _build_loaders_path(config))


@patch(utils, "load_split_dataloaders")
def _load_loaders_cache(
    _original: AnyCallable, config: Config
) -> tuple[AbstractDataLoader, ...] | None:
    """Return the cached loaders if they are valid, and otherwise None."""
    explicit_path = config["dataloaders_save_path"]
    if not (config["save_dataloaders"] or explicit_path):
        return None
    cached = _read_cache(config, explicit_path, _build_loaders_path(config))
    if not (
        isinstance(cached, dict)
        and cached.get("fingerprint") == _compute_loaders_fingerprint(config)
    ):
        return None
    for loader in cached["loaders"]:
        loader.config = config
        loader.transform = construct_transform(config)  # It adds keys that the model reads.
    return cached["loaders"]
