"""A sharded audit produces the same report as an unsharded one."""

import random

import pytest

import seqaudit
from seqaudit.core.progress import ignore_progress
from seqaudit.operations.audit.plan import AuditPlan
from seqaudit.operations.audit.run import run_audit
from seqaudit.operations.audit.sharding import ShardsPendingError, ShardStore


@pytest.fixture(scope="module")
def model_and_data(checkpoint, log):
    return seqaudit.load_model(checkpoint), seqaudit.load_data(log)


@pytest.mark.parametrize(
    ("fields", "shard_gflop", "stages"),
    [
        ({"targets": 2}, 0.2, {"attacking", "appending a free item"}),
        ({"method": "search", "targets": 1, "budget": [1, 2], "edits": ["insert", "delete"]}, 3, {"attacking"}),
        (
            {"method": "paper", "label": "top", "protocol": "sampled", "controls": ["simalter"], "targets": 2},
            0.2,
            {"attacking"},
        ),
        ({"method": "exact", "targets": "all"}, 0.8, {"surveying the catalogue", "attacking"}),
    ],
)
def test_shards_computed_in_any_order_merge_to_the_same_report(model_and_data, fields, shard_gflop, stages):
    plan = AuditPlan.from_fields({"users": 30, "min_similarity": 0.0, "examples": "all"} | fields, None, None)
    stored_shards, setup_cache, sharded_stages, merged = {}, {}, set(), None
    while merged is None:
        shard_store = ShardStore(stored_shards.get, shard_gflop, max_gflop=1e9, setup_cache=setup_cache)
        try:
            merged = run_audit(*model_and_data, None, plan, ignore_progress, shard_store)
        except ShardsPendingError as step:
            names = random.Random(0).sample(list(step.user_counts), len(step.user_counts))
            stored_shards |= shard_store.new_shards | {
                name: step.compute_shard(name, ignore_progress) for name in names
            }
            sharded_stages.add(step.stage)
    expected = run_audit(*model_and_data, None, plan, ignore_progress)
    assert stages <= sharded_stages
    assert merged.examples == expected.examples != []
    assert merged.model_dump(exclude={"timing"}) == expected.model_dump(exclude={"timing"})
