"""The lines that errors about the items of a YAML list will name."""

import pytest

from pp_adaptor.formats.yaml_file import find_item_lines


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("Jobs:\n  - a\n\n  - b\n", [2, 4]),
        ("<<:\n  jobs:\n    - a\n    - b\n", [3, 4]),
        ("jobs: [a]\n<<:\n  jobs: [b, c]\n", [1]),
    ],
    ids=["plain", "merged", "own key wins"],
)
def test_each_item_has_its_line(tmp_path, text, lines):
    path = tmp_path / "jobs.yaml"
    path.write_text(text)
    assert find_item_lines(path, "jobs") == lines
