"""Fixes for device selection and distributed training."""

import os
import socket
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from recbole.config import Config
from recbole.quick_start import quick_start
from recbole.trainer import trainer
from recbole.utils import utils
from torch.nn.parallel import DistributedDataParallel

from recbole_spectral.recbole_plugin.patching import AnyCallable, patch, replace_attribute
from recbole_spectral.runtime.devices import normalize_gpu_ids, select_device

_STORE_TIMEOUT = timedelta(minutes=30)  # torch's default for a gloo process group
_original_run_recboles = quick_start.run_recboles


@patch(Config, "_init_device")
def _select_configured_device(_original: AnyCallable, config: Config) -> None:
    """Select the device from `use_gpu` and `gpu_id`.

    RecBole ignores `use_gpu`, and selects a GPU by overwriting CUDA_VISIBLE_DEVICES, which has no
    effect once CUDA is initialized.
    """
    config["gpu_id"] = normalize_gpu_ids(config["gpu_id"])
    config["single_spec"] = "local_rank" not in config  # RecBole's name for "not distributed"
    config["local_rank"] = config["local_rank"] or 0
    config["device"] = select_device(config["use_gpu"], config["gpu_id"], config["local_rank"])
    config["use_gpu"] = bool(config["use_gpu"] and config["gpu_id"])
    if not config["single_spec"]:
        _join_process_group(config)
        if config["local_rank"] != 0:
            config.final_config_dict.update(state="error", show_progress=False, verbose=False)


def _join_process_group(config: Config) -> None:
    """Initialize `torch.distributed`, with gloo on a CPU; RecBole always uses NCCL."""
    rank = config["local_rank"] + config["offset"]
    host = config["ip"]
    port = int(config["port"])
    listener = None
    # For a run on one machine, bind the socket to the loopback interface. By default, torch listens
    # on every interface.
    if host in ("localhost", "127.0.0.1"):
        host = "127.0.0.1"
        listener = socket.create_server((host, port)).detach() if rank == 0 else None
        if sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.TCPStore(
        host,
        port,
        config["world_size"],
        is_master=rank == 0,
        timeout=_STORE_TIMEOUT,
        master_listen_fd=listener,
    )
    backend = "nccl" if config["device"].type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=config["world_size"])
    if backend == "gloo":
        torch.set_num_threads(max(1, torch.get_num_threads() // config["nproc"]))


def _wrap_on_model_device(model: torch.nn.Module, device_ids: list[int]) -> DistributedDataParallel:
    """Wrap `model` on its device, ignoring `device_ids`.

    RecBole passes the local rank, which is the wrong device on a CPU and under `gpu_id: 2,3`.
    """
    device = next(model.parameters()).device
    return DistributedDataParallel(model, device_ids=[device] if device.type == "cuda" else None)


def run_recboles(rank: int, *args: object) -> None:
    """Call RecBole's `run_recboles`, the entry point of each distributed process.

    Defining the function in this module makes a spawned process import the plugin, and thus apply
    its patches, when it unpickles the function.
    """
    _original_run_recboles(rank, *args)


replace_attribute(trainer, "DistributedDataParallel", _wrap_on_model_device)
replace_attribute(quick_start, "run_recboles", run_recboles)


@patch(utils, "ensure_dir")
def _create_directory(_original: AnyCallable, dir_path: str) -> None:
    """Create the directory with `exist_ok`; RecBole's existence check races between processes."""
    Path(dir_path).mkdir(parents=True, exist_ok=True)
