from pathlib import Path

from api import machine


def test_a_containers_limits_bind(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000000\n")
    (tmp_path / "memory.stat").write_text("anon 300000\nfile 600000\n")
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    monkeypatch.setattr(machine, "_control_groups", lambda: [Path(tmp_path, "none"), tmp_path])
    assert (machine.available_memory(), machine.usable_cores()) == (700000, 1)
