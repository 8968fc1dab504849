from deepshap.auditing import progress


def test_nested_bars_log_plain_lines_outside_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0)
    with (
        progress.create_progress_bar("outer", 2, True),
        progress.create_progress_bar("inner", 2, True) as inner,
    ):
        inner.update()
    log = capsys.readouterr().err
    assert "inner:  50%" in log and "\x1b" not in log
