"""Array strides, and the memory limit of a cgroup."""

import math

import numpy as np
import pytest

import ccnn
from ccnn.utils import memory


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_array_conversion_accepts_a_reversed_axis_of_length_one(dtype):
    column = np.arange(5, dtype=dtype)[:, None]
    assert ccnn.Empirical(column[:, ::-1]).points.tolist() == column.tolist()
    assert ccnn.Gaussian(column[2:3, 0][::-1], std=1).mean.tolist() == [2]
    assert ccnn.signature(column[None][::-1], 1).tolist() == [[4]]


V1_UNLIMITED = 2**63 - 4096


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": 2000}, 2000),
        ("0::/", {"memory.max": "max"}, math.inf),
        (
            "0::/slurm/job/step",
            {
                "slurm/memory.max": 8000,
                "slurm/job/memory.max": 2000,
                "slurm/job/step/memory.max": "max",
                "slurm/other/memory.max": 10,
            },
            2000,
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/job\n0::/",
            {
                "memory/memory.limit_in_bytes": V1_UNLIMITED,
                "memory/job/memory.limit_in_bytes": 2000,
                "memory/other/memory.limit_in_bytes": 10,
            },
            2000,
        ),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2000}, 2000),
        (None, {}, math.inf),
    ],
    ids=["v2", "v2-unlimited", "v2-nested", "v1", "v1-container", "no-cgroups"],
)
def test_read_cgroup_memory_limit_returns_the_minimum_over_ancestors(
    tmp_path, membership, files, expected
):
    contents = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (
        contents | ({"proc/self/cgroup": membership} if membership else {})
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert memory.read_cgroup_memory_limit(tmp_path) == expected


def test_sample_above_the_cgroup_limit_raises_memory_error(monkeypatch):
    monkeypatch.setattr(memory, "read_cgroup_memory_limit", lambda: 2e8)
    monkeypatch.setattr(memory, "_get_physical_memory", memory._get_physical_memory.__wrapped__)
    with pytest.raises(MemoryError, match=r"the limit here is 0\.2 GB"):
        ccnn.Gaussian(0, std=1).sample(10**7)
