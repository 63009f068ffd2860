"""What Tilery reads of the machine."""

import os

from tilery.runtime.host import usable_cpus


def test_a_control_groups_name_may_be_any_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    group = tmp_path / "sys/fs/cgroup" / os.fsdecode(b"caf\xe9 jobs")
    for path, data in ((tmp_path / "proc/self/cgroup", b"0::/caf\xe9 jobs\n"), (group / "cpu.max", b"300 100\n")):
        path.parent.mkdir(parents=True)
        path.write_bytes(data)
    assert usable_cpus(tmp_path) == 3
