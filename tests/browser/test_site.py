"""The built site and the demo's report, in Chromium. Build pages first: `make docs`."""

import os
import re
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect

import ccnn
from ccnn import demo
from tools.browser import TIMEOUT_MS, collect_page_errors, launch_chromium, serve_directory

pytestmark = pytest.mark.browser

ROOT = Path(__file__).parents[2]
SITE = Path(os.environ.get("SITE", ROOT / "_docs")).resolve()
PHONE_WIDTH = 390  # pixels
ALL_PLOTS_RENDERED = """() => !document.querySelector(".figure-group:empty")
    && [...document.querySelectorAll("div.plot, .plotly-graph-div")].every(
    plot => plot.querySelector(".scatterlayer path[d], .barlayer path[d], .heatmaplayer image, "
        + ".boxlayer path[d], .contourlayer path[d], .violinlayer path[d]"))"""
GET_MARKS = "root => [...root.querySelectorAll('.cartesianlayer')].map(g => g.innerHTML).join()"


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.resources = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.ids.add(attributes.get("id"))
        if target := attributes.get("href") or attributes.get("src"):
            (self.links if tag == "a" else self.resources).append(target)


@pytest.fixture(scope="module")
def pages():
    parsed_pages = {path: ParsedPage(path) for path in sorted(SITE.rglob("*.html"))}
    assert parsed_pages, f"There is no site in {SITE}. Run `make docs`."
    return parsed_pages


def is_unbuilt_page(target):
    return (ROOT / "nbs" / target.relative_to(SITE)).with_suffix(".ipynb").exists()


def open_page(page, path):
    page.goto(path.as_uri())
    page.wait_for_function(ALL_PLOTS_RENDERED)


def assert_redraws(figure, move_slider, **options):
    marks = figure.evaluate(GET_MARKS)
    move_slider(**options)
    figure.page.wait_for_function(
        f"([root, marks]) => ({GET_MARKS})(root) !== marks",
        arg=[figure.element_handle(), marks],
    )


def swipe_up(page, start_y):
    session = page.context.new_cdp_session(page)
    for index, event_type in enumerate(["touchStart", *["touchMove"] * 5, "touchEnd"]):
        points = [] if event_type == "touchEnd" else [{"x": 200, "y": start_y - 25 * index}]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})


def test_site_lists_every_page_and_public_name(pages):
    expected = {path.relative_to(SITE).as_posix() for path in pages}
    sidebar = {link.removeprefix("./") for link in pages[SITE / "tour.html"].links}
    assert expected - sidebar == set()
    ids = pages[SITE / "reference.html"].ids
    assert [name for name in ccnn.__all__ if not {name, f"ccnn.{name}"} & ids] == []


def test_links_resolve_and_resources_are_local(pages):
    errors = []
    for path, page in pages.items():
        errors += [(path, url) for url in page.resources if urlsplit(url).netloc]
        for link in map(urlsplit, page.links + page.resources):
            if link.scheme or link.netloc:
                continue
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            assert target.is_relative_to(SITE), (path, link.geturl())
            is_anchor_missing = (
                link.fragment
                and target in pages
                and unquote(link.fragment) not in pages[target].ids
            )
            if is_anchor_missing or not (target.exists() or is_unbuilt_page(target)):
                errors.append((path, link.geturl()))
    assert errors == []


def test_reference_shows_argument_types_and_no_addresses():
    with launch_chromium() as page:
        open_page(page, SITE / "reference.html")
        assert not re.search(r" at 0x|Args:|ccnn\.LawNet\(", page.inner_text("main"))
        assert "problem (Problem)" in page.inner_text("#fit")


def test_search_opens_the_reference_entry_first():
    names = ["fit", "solve", "load", "barron", "Gaussian", "metrics.witness", "games.play"]
    with serve_directory(SITE) as url, launch_chromium() as page:
        page.goto(url)
        for name in names:
            query = name.rpartition(".")[2]
            page.locator(".aa-Input").fill(query)
            expect(page.locator(".aa-Item a").first).to_have_attribute(
                "href", re.compile(rf"reference\.html\?q={query}#{name}$"), timeout=TIMEOUT_MS
            )


def test_every_page_draws_fits_a_phone_and_responds_to_sliders(pages):
    slider_count = 0
    with launch_chromium(PHONE_WIDTH, 800) as page:
        errors = collect_page_errors(page, "file:")
        for path in pages:
            try:
                open_page(page, path)
                assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
                for figure in page.locator(".figure-group:has(input:visible)").all():
                    slider = figure.locator("input")
                    key = "End" if slider.input_value() == "0" else "Home"
                    assert_redraws(figure, slider.press, key=key)
                    slider_count += 1
            except Exception as error:
                errors.append(f"{path}: {error}")
    assert errors == []
    assert slider_count >= 10


def test_phone_stacks_panels_and_scrolls_under_a_swipe():
    with launch_chromium(PHONE_WIDTH, 800, has_touch=True) as page:
        open_page(page, SITE / "tutorials/your_own_equation.html")
        plots = page.locator(".figure-group").first.locator("div.plot").all()
        plots[1].scroll_into_view_if_needed()
        upper, lower = (plot.bounding_box() for plot in plots[:2])
        assert lower["y"] >= upper["y"] + upper["height"]
        scroll_before = page.evaluate("scrollY")
        swipe_up(page, lower["y"] + lower["height"] / 2)
        page.wait_for_function("minimum => scrollY > minimum", arg=scroll_before + 50)


def test_demo_report_draws_and_responds_offline(tmp_path):
    demo.main(tmp_path / "demo.html", effort="quick")
    with launch_chromium() as page:
        errors = collect_page_errors(page, "file:")
        open_page(page, tmp_path / "demo.html")
        figures = page.locator(".js-plotly-plot:has(.slider-container)").all()
        for figure in figures:
            rail = figure.locator(".slider-rail-touch-rect")
            is_at_start = figure.evaluate("plot => plot.layout.sliders[0].active === 0")
            x = rail.bounding_box()["width"] - 2 if is_at_start else 2
            assert_redraws(figure, rail.click, position={"x": x, "y": 8}, force=True)
    assert len(figures) == 4
    assert errors == []
