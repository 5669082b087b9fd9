import re

import pytest

from tests.support.command import assert_one_clear_message, plait


@pytest.mark.slow
def test_the_demo_learns_to_see_hear_and_draw_offline_and_balancing_saves_waiting(tmp_path):
    result = plait("demo", "--to", tmp_path / "demo", HF_HUB_OFFLINE="1")
    assert (result.returncode, result.stderr) == (0, "")
    scores = {title: int(score) for title, score in re.findall(r"(\w+): (\d+)% \(measured", result.stdout)}
    assert scores["images"] >= 90 and scores["sounds"] >= 90 and scores["drawings"] >= 75
    balanced, round_robin = map(
        float, re.search(r"([\d.]+)% of the time .* against ([\d.]+)%", result.stdout).groups()
    )
    assert balanced < round_robin / 2
    assert result.stdout.strip().endswith(str(page := tmp_path / "demo" / "report.html")) and page.is_file()


def test_the_demo_leaves_other_files_alone(tmp_path):
    (tmp_path / "train.jsonl").write_text("mine")
    assert_one_clear_message(plait("demo", "--to", tmp_path), "--to")
    assert (tmp_path / "train.jsonl").read_text() == "mine"
