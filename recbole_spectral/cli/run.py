"""Fit, validate and test one model.

Any other flag sets a config key, such as --rank=20, --topk 10 20 or --eval_args.mode=uni100.
"""

import argparse
import sys

from recbole_spectral.cli.argument_groups import CONFIG_FILES, DATASET, RESULT_FILE, Argument
from recbole_spectral.cli.arguments import CommandParser
from recbole_spectral.cli.models import describe_models
from recbole_spectral.cli.output import claim_result_file, log_to_console, log_to_file
from recbole_spectral.config.values import Settings
from recbole_spectral.errors import SpectralError, describe_error

_ARGUMENTS = [
    Argument("--model", "-m", help="name of a bundled or builtin model, or module:Class"),
    Argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="CHECKPOINT",
        help="resume training from CHECKPOINT or, if it is omitted, from the latest checkpoint of "
        "the same command",
    ),
    Argument(
        "--nproc",
        type=int,
        default=1,
        help="number of training processes on this machine, one per GPU (default: %(default)s)",
    ),
    Argument(
        "--world_size",
        type=int,
        default=-1,
        help="number of training processes on all machines (default: --nproc)",
    ),
    Argument(
        "--group_offset",
        type=int,
        default=0,
        help="global rank of this machine's first process (default: %(default)s)",
    ),
    Argument(
        "--ip", default="localhost", help="address of the machine of rank 0 (default: %(default)s)"
    ),
    Argument(
        "--port",
        type=int,
        default=5678,
        help="port of the process of rank 0 (default: %(default)s)",
    ),
]


def main(argv: list[str]) -> int:
    """Run the `run` command, and return its exit status."""
    parser = CommandParser(
        "run", __doc__, DATASET, CONFIG_FILES, RESULT_FILE, _ARGUMENTS, epilog=describe_models()
    )
    args, settings = parser.parse_with_settings(argv)
    flags = vars(args)
    settings |= {key: flags[key] for key in ("model", "dataset") if flags[key]}
    # Only the machine of rank 0 writes the result file, because the machines may share a disk.
    if args.group_offset:
        args.result_file = None
    with claim_result_file(args.result_file, inputs=[*args.config_files, str(args.resume)]):
        if args.nproc != 1 or args.world_size > 0:
            return _run_distributed(args, settings)
        for name in ("ip", "port", "group_offset"):
            if flags[name] != parser.get_default(name):
                raise SpectralError(f"--{name} requires distributed training: see --nproc")
        _run_model(args, settings)
    return 0


def _run_model(args: argparse.Namespace, settings: Settings) -> None:
    from recbole_spectral.experiments.run import build_run_config, execute_run

    config, checkpoint = build_run_config(settings, args.config_files, args.resume)
    log_to_file(config)
    result = execute_run(config, checkpoint)
    if config["local_rank"] == 0:
        print(f"\n{result}")
        if args.result_file:
            result.save(args.result_file)


def _run_distributed(args: argparse.Namespace, settings: Settings) -> int:
    """Run the model in `--nproc` child processes, and return the exit status."""
    world_size = args.world_size if args.world_size > 0 else args.nproc
    if args.nproc < 1 or not 0 <= args.group_offset <= world_size - args.nproc:
        raise SpectralError(
            "nproc must be at least 1, and group_offset between 0 and world_size - nproc, got "
            f"nproc={args.nproc}, group_offset={args.group_offset}, world_size={world_size}"
        )
    import torch.multiprocessing as mp

    from recbole_spectral.experiments.run import build_run_config

    # Build the config only to validate it, so that an error is reported once and not per process.
    build_run_config(settings, args.config_files, args.resume)
    settings = settings | {
        "nproc": args.nproc,
        "world_size": world_size,
        "offset": args.group_offset,
        "ip": args.ip,
        "port": args.port,
    }
    try:
        mp.spawn(_run_worker, (args, settings), args.nproc)
    except mp.ProcessExitedException as error:
        if error.signal_name:
            raise SpectralError(
                f"process {error.error_index} was terminated by {error.signal_name}"
            ) from None
        return 1  # The worker has printed its error.
    return 0


def _run_worker(local_rank: int, args: argparse.Namespace, settings: Settings) -> None:
    import torch.distributed as dist

    log_to_console()
    try:
        _run_model(args, settings | {"local_rank": local_rank})
    except Exception as error:
        sys.exit(f"error: {describe_error(error)}")
    dist.barrier()
    dist.destroy_process_group()
