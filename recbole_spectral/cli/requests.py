"""Convert parsed flags to the typed arguments of `serving`."""

import argparse
from dataclasses import fields

from recbole_spectral.config.novelty_options import NOVELTY_KEYS
from recbole_spectral.config.values import Settings
from recbole_spectral.io.schema import ReadOptions
from recbole_spectral.serving.batch_requests import (
    ItemFilter,
    RecommendRequest,
    SimilarItemsRequest,
)


def collect_read_keywords(args: argparse.Namespace) -> Settings:
    """Return the values of those fields of `ReadOptions` that the command has flags for."""
    names = {field.name for field in fields(ReadOptions)}
    return {name: value for name, value in vars(args).items() if name in names}


def _collect_common_fields(args: argparse.Namespace) -> Settings:
    return {
        "checkpoint": args.checkpoint,
        "model": args.model,
        "use_gpu": not args.cpu,
        "k": args.k,
        "titles_file": args.items,
        "read_options": ReadOptions(**collect_read_keywords(args)),
    }


def build_recommend_request(args: argparse.Namespace) -> RecommendRequest:
    """Build the request of the `recommend` command."""
    flags = vars(args)
    load_keys = {key: flags[key] for key in NOVELTY_KEYS if flags[key] is not None}
    # Loading calibrates the novelty reranking, so it must use the requested beta_tilde too.
    if load_keys and args.beta_tilde is not None:
        load_keys["beta_tilde"] = args.beta_tilde
    if args.max_per_category:
        load_keys["max_per_category"] = ",".join(args.max_per_category)
    return RecommendRequest(
        **_collect_common_fields(args),
        load_keys=load_keys,
        ids=args.users,
        ids_file=args.users_file,
        allow=ItemFilter(args.allow, args.allow_file, args.allow_pairs),
        deny=ItemFilter(args.deny, args.deny_file, args.deny_pairs),
        histories=args.histories,
        on_unknown=args.on_unknown,
        exclude_known=args.exclude_known,
        beta_tilde=args.beta_tilde,
    )


def build_similar_items_request(args: argparse.Namespace) -> SimilarItemsRequest:
    """Build the request of the `similar` command."""
    return SimilarItemsRequest(
        **_collect_common_fields(args),
        load_keys={},
        ids=args.to,
        ids_file=args.to_file,
        allow=ItemFilter(args.allow, args.allow_file),
        deny=ItemFilter(args.deny, args.deny_file),
    )
