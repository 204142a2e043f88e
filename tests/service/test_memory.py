"""The default memory limits follow the cgroup."""

import pytest

from models_store.store import MB
from workers.settings import Limits

V1_UNLIMITED = 2**63 - 4096
V1_MOUNT, V2_MOUNT = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw,nsdelegate"


@pytest.mark.parametrize(
    ("cgroup", "mount_root", "mount_type", "limits"),
    [
        ("0::/", "/", V2_MOUNT, {"memory.max": 400 * MB}),
        ("0::/pod/app", "/", V2_MOUNT, {"pod/memory.max": 400 * MB, "pod/app/memory.max": "max"}),
        ("4:memory:/docker/a1\n0::/", "/docker/a1", V1_MOUNT, {"memory.limit_in_bytes": 400 * MB}),
        (
            "4:cpu,memory:/job",
            "/",
            V1_MOUNT,
            {"memory.limit_in_bytes": V1_UNLIMITED, "job/memory.limit_in_bytes": 400 * MB},
        ),
    ],
    ids=["v2 container", "v2 parent limit", "v1 container", "v1 host"],
)
def test_memory_limits_default_to_three_quarters_of_the_cgroup_limit(
    tmp_path, monkeypatch, cgroup, mount_root, mount_type, limits
):
    (tmp_path / "cgroup").write_text(f"{cgroup}\n")
    (tmp_path / "mountinfo").write_text(
        f"27 1 8:1 / / rw - ext4 /dev/sda1 rw\n40 27 0:36 {mount_root} {tmp_path}/fs rw shared:9 - {mount_type}\n"
    )
    for name, limit in limits.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(f"{limit}\n")
    monkeypatch.setattr("workers.settings._PROC_SELF", tmp_path)
    assert (Limits().max_job_memory_mb, Limits().max_upload_memory_mb) == (300, 300)
