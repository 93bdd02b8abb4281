"""Compute the metrics of a checkpoint without fitting the model again.

Any other flag sets a config key, such as --metrics Recall Nov PRU --topk 10 50, or --data_path=DIR
if the dataset has moved. The checkpoints of most of RecBole's builtin models are pickles, which
need --trust_pickle.
"""

import recbole_spectral
from recbole_spectral.cli.argument_groups import CHECKPOINT, CONFIG_FILES, EXECUTOR, RESULT_FILE
from recbole_spectral.cli.arguments import CommandParser
from recbole_spectral.cli.output import claim_result_file


def main(argv: list[str]) -> None:
    """Run the `evaluate` command."""
    parser = CommandParser("evaluate", __doc__, CHECKPOINT, CONFIG_FILES, RESULT_FILE, EXECUTOR)
    args, settings = parser.parse_with_settings(argv)
    if args.model:
        settings["model"] = args.model
    with claim_result_file(args.result_file, inputs=[args.checkpoint, *args.config_files]):
        result = recbole_spectral.evaluate(
            args.checkpoint, args.config_files, jobs=args.jobs, scheduler=args.scheduler, **settings
        )
        print(f"\n{result}")
        if args.result_file:
            result.save(args.result_file)
