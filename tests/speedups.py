"""Patches of the libraries that shorten the tests without changing any result."""

import math
import os
from hashlib import sha256
from pathlib import Path

import torch

from recbole_spectral.recbole_plugin.data.atomic_files import _AtomicFileReader
from recbole_spectral.runtime import memory

_MIN_CACHED_MATRIX_SIZE = 900  # The Gram matrix of ml-100k has 944 rows.
_eigendecompositions = {}


def skip_seeding_of_absent_devices(monkeypatch):
    """Skip seeding absent devices, for which torch slowly formats a stack trace on each call."""
    for backend in (torch.cuda, torch.mtia, torch.xpu):
        if not backend.is_available():
            monkeypatch.setattr(backend, "manual_seed", lambda seed: None)
            monkeypatch.setattr(backend, "manual_seed_all", lambda seed: None)


def cache_large_eigh(monkeypatch):
    """Cache `torch.linalg.eigh`, because many tests decompose the Gram matrix of ml-100k."""
    eigh = torch.linalg.eigh

    def compute_cached_eigh(matrix):
        if not matrix.is_cpu or len(matrix) < _MIN_CACHED_MATRIX_SIZE:
            return eigh(matrix)
        key = sha256(matrix.numpy().tobytes()).digest()
        if key not in _eigendecompositions:
            _eigendecompositions[key] = eigh(matrix)
        return torch.return_types.linalg_eigh([part.clone() for part in _eigendecompositions[key]])

    monkeypatch.setattr(torch.linalg, "eigh", compute_cached_eigh)


def cache_atomic_files(monkeypatch):
    """Parse each interaction file once per test, because many tests start dozens of runs."""
    read_frame = _AtomicFileReader.read_frame
    frames = {}

    def read_cached_frame(reader, columns):
        if reader.suffix != "inter":
            return read_frame(reader, columns)
        settings = tuple(reader.config[key] for key in ("encoding", "seq_separator", "seq_len"))
        key = (
            Path(reader.path).read_bytes(),
            repr((reader.header, reader.id_fields, columns, settings)),
        )
        if key not in frames:
            frames[key] = read_frame(reader, columns)
        frame = frames[key].copy()
        for field, column in columns.items():
            reader._register_field(field, column.field_type, frame[field].array)
        return frame

    monkeypatch.setattr(_AtomicFileReader, "read_frame", read_cached_frame)


def skip_synchronization_and_collection(monkeypatch):
    """Skip flushes to the disk, and the garbage collection before each measurement of memory."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(memory, "_MIN_BYTES_TO_COLLECT", math.inf)
