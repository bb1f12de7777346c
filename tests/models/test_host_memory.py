from jaxfill.models import host_memory


def test_the_tightest_control_group_limits_free_memory(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("1:name=systemd:/other\n0::/job/step/task\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    assert host_memory.available() > 10**6
    for name, limit in {"job": 1000, "job/step": 5000, "job/step/task": "max"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "memory.max").write_text(f"{limit}\n")
        (tmp_path / name / "memory.current").write_text("900\n")
        (tmp_path / name / "memory.stat").write_text("anon 870\nactive_file 10\ninactive_file 20\n")
    assert host_memory.available() == 1000 - 870
