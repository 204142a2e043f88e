import torch

from seqaudit.operations.extract.generators import RandomGenerator
from seqaudit.operations.extract.oracle import Oracle, QueryLog, ServingConfig

# A spec that exercises every step, with too few queries for an accurate surrogate.
FAST_SPEC = {"queries": 300, "list_length": 20, "epochs": 1, "width": 16, "users": 50, "transfer_users": 0}


def make_query_log(model, lengths, list_length=6, jump_probability=0.3, **serving_options):
    serving_config = ServingConfig(len(model.items), list_length, **serving_options)
    query_log = QueryLog(Oracle(model, serving_config, sum(lengths), seed=0), lambda query_count: None)
    query_log.run_queries(
        torch.tensor(lengths),
        RandomGenerator(serving_config.item_count, torch.Generator().manual_seed(0), jump_probability),
    )
    return query_log


def list_prefixes(query_log):
    """Return each query's history, as a list of item indices."""
    prefixes = query_log.get_prefixes(torch.arange(len(query_log)))
    return [
        prefixes.items[start : start + length].tolist()
        for start, length in zip(prefixes.starts, prefixes.lengths, strict=True)
    ]
