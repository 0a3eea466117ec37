"""The HTML report."""

import re
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import autochunk
from support import mlp

HOSTILE = '<script>alert("é&")</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)

    def find(self, tag, style):
        return [found for name, found in self.tags if (name, found.get("class")) == (tag, style)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({HOSTILE: mlp()[0]})

    def forward(self, x):
        return self.layers[HOSTILE](x)


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    fast = autochunk.compile(Net(), (torch.randn(2048, 8),), max_memory="30%")
    path = tmp_path_factory.mktemp("report") / "a page.html"
    fast.save_report(path)
    return fast, Page(path)


def test_the_plan_stays_under_the_limit_that_the_unchunked_model_crosses(reported):
    _, page = reported
    (limit,) = (float(line["y1"]) for line in page.find("line", "limit"))
    highest = {
        s: min(float(bar["y"]) for bar in page.find("rect", s)) for s in ("unchunked", "loop")
    }
    assert highest["unchunked"] < limit <= highest["loop"]


def test_names_stay_text_and_nothing_is_fetched(reported):
    _, page = reported
    assert f"layers.{HOSTILE}.1" in page.text
    assert any(re.fullmatch(r"test_report\.py:\d+", text) for text in page.text)
    assert not any(tag == "script" or {"src", "href"} & found.keys() for tag, found in page.tags)


def test_the_smallest_limit_offered_compiles(reported):
    fast, page = reported
    limits = [text for text in page.text if re.fullmatch(r"\d+(KiB|MiB|B)", text)]
    assert len(limits) > 5
    smallest = autochunk.compile(fast, (torch.randn(2048, 8),), max_memory=limits[-1])
    assert smallest.report.peak_bytes < fast.report.peak_bytes


def test_a_page_that_cannot_be_written_is_an_error(reported, tmp_path):
    fast, _ = reported
    with pytest.raises(autochunk.AutoChunkError, match="absent"):
        fast.save_report(tmp_path / "absent" / "page.html")
    fast.save(tmp_path / "model")
    with pytest.raises(autochunk.AutoChunkError, match=r"from autochunk\.compile"):
        autochunk.load(tmp_path / "model").save_report(tmp_path / "page.html")
