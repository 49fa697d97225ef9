import re
from urllib.parse import unquote

import nbformat
import pytest

from rlhf_nb.errors import InputError
from rlhf_nb.publishing.handout import handout
from rlhf_nb.runs.lessons import COURSE, LESSONS
from rlhf_nb.teaching import exercises


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return handout(tmp_path_factory.mktemp("for the class") / "out").parents[1]


def test_the_site_needs_no_network_and_no_script_and_its_links_lead_somewhere(folder):
    pages = list(folder.glob("site/**/*.html"))
    assert len(pages) > len(LESSONS)
    for page in pages:
        html = page.read_text(encoding="utf-8")
        assert not re.search(r"<script|<(?:img|link)[^>]+=\"https?:", html), page
        for link in re.findall(r'(?:href|src)="(?![a-z]+:|#)([^"#]+)', html):
            assert (page.parent / unquote(link)).is_file(), (page, link)


@pytest.mark.parametrize("lesson", COURSE)
def test_a_lessons_page_has_its_formulas_drawn_and_its_pictures(folder, lesson):
    page = folder / "site" / "notebooks" / LESSONS[lesson].notebook
    html = page.with_suffix(".html").read_text(encoding="utf-8")
    assert "<math" in html and "$$" not in html and html.count("data:image/png") >= 3
    assert not re.findall(r"<m[iot][^>]*>\\[a-zA-Z]+", html)  # a command that was not understood


def test_the_notebooks_give_nothing_away(folder, monkeypatch):
    checks = []
    for path in folder.glob("course/notebooks/*.ipynb"):
        for cell in nbformat.read(path, as_version=4).cells:
            assert not cell.get("outputs") and 'class="answer"' not in cell.source
            checks += re.findall(r"\w+ = check\(.*", cell.source)
    assert len(checks) == len(exercises.EXERCISES)
    shown = []
    monkeypatch.setattr(exercises, "display", lambda page, raw: shown.append(page["text/html"]))
    for line in checks:
        exec(line, {"check": exercises.check, f"my_{line.split()[0]}": lambda: None})
    assert all("Hint" in page and "Solution" not in page for page in shown)


def test_a_folder_that_holds_something_is_left_alone(folder):
    with pytest.raises(InputError, match="not empty"):
        handout(folder)
