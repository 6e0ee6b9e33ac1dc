from pathlib import Path

from api import machine


def test_a_containers_limits_bind(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000000\n")
    (tmp_path / "memory.stat").write_text("anon 300000\nfile 600000\n")
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    monkeypatch.setattr(machine, "_control_groups", lambda: [Path(tmp_path, "none"), tmp_path])
    assert (machine.available_memory(), machine.usable_cores()) == (700000, 1)


def test_two_allowed_threads_of_one_core_count_once(tmp_path, monkeypatch):
    for processor, siblings in {0: "0,8", 8: "0,8", 1: "1,9", 2: "2,10"}.items():
        topology = tmp_path / f"cpu{processor}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{siblings}\n")
    monkeypatch.setattr(machine, "PROCESSORS", tmp_path)
    monkeypatch.setattr(machine, "_control_groups", list)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: {0, 8, 1})
    assert machine.usable_cores() == 2
