import torch

from bitlathe.app.cli.doctor import doctor


def test_it_reports_versions_and_devices(capsys):
    doctor()
    report = capsys.readouterr().out
    assert f"torch {torch.__version__}".partition("+")[0] in report and "cpu:" in report
    assert "cannot tell" not in report


def test_a_missing_library_is_named_with_its_remedy(capsys, monkeypatch):
    def missing(name):
        raise OSError("libxcb-cursor.so.0: cannot open shared object file")

    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("bitlathe.app.window.requirements.ctypes", type("ctypes", (), {"CDLL": missing}))
    doctor()
    report = capsys.readouterr().out
    assert "libxcb-cursor.so.0" in report and "apt install" in report
