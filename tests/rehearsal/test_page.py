import html.parser
import os
import shutil
import subprocess

import pytest

from neuron_hf.rehearsal import wording
from tests.rehearsal.test_rehearse import IN_ITS_OWN_SHAPES, PLANTED, rehearsed

NAME = '</title><script>alert("x")</script> & {{ 7*7 }} é 名前 🙂'
PATH = "a <img src=x onerror=y> 'q' &amp; #%20 \x1b[31m.py"
SHOWN_PATH = r"a <img src=x onerror=y> 'q' &amp; #%20 \x1b[31m.py"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


class Document(html.parser.HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.texts.append((self.lasttag, data))


@pytest.fixture(scope="module")
def odd():
    body = PLANTED.replace("**common", f"**common, run_name={NAME!r}")
    return rehearsed(body, "--steps=3", marks=["mask"], path=PATH, env=IN_ITS_OWN_SHAPES)


def check(markup, run):
    document = Document(markup)
    assert {("h1", NAME), ("title", f"Rehearsal of {NAME}")} <= set(document.texts)
    assert ("b", run.lines["mask"].replace(PATH, SHOWN_PATH)) in document.texts
    assert ("code", "self.words = ids[ids > 4]  # mask") in document.texts
    assert not {"script", "img", "link"} & set(document.tags) and not {"src", "href", "onerror"} & document.attributes
    assert document.tags.count("svg") == 4


def test_odd_names_stay_text(odd):
    check(odd.page, odd)
    assert SHOWN_PATH in odd.table and "\x1b" not in odd.table
    assert odd.report["job"]["target"] == PATH
    assert wording.printable("\udcff.py") == r"\udcff.py"  # not in PATH, since Dynamo fails under such a script


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_a_browser_shows_them_as_text(odd, tmp_path):
    page = tmp_path / "report #1 é.html"
    page.write_text(odd.page, encoding="utf-8")
    flags = [*QUIET.split(), f"user-data-dir={tmp_path / 'profile'}", "dump-dom", *["no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.run(
        [BROWSER, *(f"--{flag}" for flag in flags), page.as_uri()], capture_output=True, check=True, timeout=300
    )
    check(shown.stdout.decode(), odd)


def test_figures_are_short():
    assert [wording.size(count) for count in (0, 513 * 2**20, 24 * 2**30)] == ["0 KiB", "513 MiB", "24 GiB"]
    spans = [(0.0012, 0.05), (0.123, 1.54), (258, 1320)]
    assert list(map(wording.span, spans)) == ["1.2 to 50 ms", "0.12 to 1.5 s", "4.3 to 22 min"]
