"""The examples in the README and the manual run: each page in order, in one namespace.

The README and the study also show what their examples print, in a text block after each.
`python -m experiments.study` renews those blocks.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(BLOCK.pattern + r"(?:\n\n```text\n(.*?)^```)?", BLOCK.flags)
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
# Absolute Monte Carlo error. The README's fit draws its latents, and in the study only checks draw.
NOISE = {"README.md": 0.1, "analysis.md": 0.02}
LONG = "README.md", "analysis.md", "groups.md", "priors.md"


def assert_same_output(printed, shown, noise):
    """The words are the same, and the numbers agree to within noise, rounding and 3%."""
    printed, shown = (re.sub(r"\d+ steps?(, after \d+)?", "steps", one) for one in (printed, shown))
    assert NUMBER.sub("#", printed).split() == NUMBER.sub("#", shown).split()
    for new, old in zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True):
        rounding = 10.0 ** -len(old.partition(".")[2])
        assert abs(float(new) - float(old)) <= noise + rounding + 0.03 * abs(float(old)), printed


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name in LONG))
        for page in PAGES
        if BLOCK.search(page.read_text("utf-8"))
    ],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {}
    for block, shown in EXAMPLE.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        if page.name in NOISE:
            assert_same_output(printed, shown, NOISE[page.name])


@pytest.mark.parametrize(
    "printed", ["", "a 1.50 in 9 steps", "a -1.00 in 9 steps", "b 1.00 in 9 steps"]
)
def test_other_output_is_noticed(printed):
    assert_same_output("a   1.02 in 12 steps", "a 1.00 in 9 steps", noise=0.02)
    with pytest.raises(AssertionError):
        assert_same_output(printed, "a 1.00 in 9 steps", noise=0.02)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", BLOCK.sub("", page.read_text("utf-8")))
    for name, anchor in links:
        target = page.parent / (name or page.name)
        assert target.exists()
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in titles]
