"""The HTML report, in Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from harness.model.modes import matrix
from harness.reporting.page import render

CASES = """
def writes_beside(graph, examples):
    return lambda x: graph(x.as_strided([2], [1], 5))

@case(inputs=lambda: torch.zeros(8)[2:4], backend=writes_beside, modes="static-v2-default",
      name="<script>", golden=False)
def misplaced(x): bump(x)

@case(inputs=vector, modes=TWO)
def changed(x): return x.sin()

@case(inputs=vector, modes=ONE, golden=False)
def sound(x): bump(x)

@case(inputs=vector, modes=ONE, golden=False)
def raises(x): raise ValueError('</script></template><img src=x onerror="document.title=1">')
"""


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = "headless disable-gpu disable-quic disable-background-networking disable-sync"
    for flag in [*flags.split(), "disable-component-update", "window-size=1280,900"]:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


def find(browser, selector):
    return browser.find_element("css selector", selector)


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def test_a_real_run_by_keyboard(project, browser):
    project.write("cases/ops.py", CASES)
    project.run("--update-goldens", "-k", "changed")
    project.edit("cases/ops.py", "x.sin()", "x.cos()")
    project.run("--harness-report=report.html").assert_outcomes(passed=1, failed=4)
    browser.get((project.root / "report.html").as_uri())
    assert find(browser, "#shown").text == "5 cells in 4 cases"

    find(browser, "#name").send_keys("<script>")
    assert find(browser, "#shown").text == "1 cell in 1 case"
    press(browser, *[Keys.TAB] * 5, Keys.ENTER)
    title = "cases/ops.py::<script> [writes_beside-static-v2-default]: mutation"
    assert find(browser, "#title").text == title
    rows = ("view", "eager", "compiled", "differ")
    ranges = [find(browser, f"#detail .{row} .ranges").text for row in rows]
    assert ranges == ["2-3", "2-3", "5-6", "2-3, 5-6"]
    press(browser, Keys.ESCAPE)
    assert browser.switch_to.active_element.text == "M"

    find(browser, "#name").send_keys(Keys.BACKSPACE * 8)
    Select(find(browser, "#outcome")).select_by_visible_text("golden")
    find(browser, "#mode").send_keys("aot v1")
    assert find(browser, "#shown").text == "1 cell in 1 case"
    press(browser, *[Keys.TAB] * 4, Keys.RIGHT, Keys.RIGHT, Keys.SPACE)
    assert "changed [aot_eager-static-v2-default]" in find(browser, "#title").text
    assert [find(browser, f"#detail {tag}").text for tag in ("del", "ins")] == ["sin", "cos"]
    assert find(browser, "#detail .removed").text.startswith("- ")

    assert "<img src=x" in find(browser, "main").text and browser.title.startswith("Failed")
    assert browser.execute_script("return document.images.length + document.scripts.length") == 1
    assert not browser.execute_script("return performance.getEntriesByType('resource')")
    assert not browser.get_log("browser")


def test_5000_cells_in_light_and_dark(tmp_path, browser):
    blank = {"reason": "", "rerun": "", "failures": [], "writes": [], "outcome": "golden"}
    cells = [
        {**blank, "case": f"case{n:03}", "mode": str(mode), "diffs": [n], "depths": []}
        for n in range(313)
        for mode in matrix()
    ]
    texts = [[f"def f(x):\n    aten.{op}(x, {n})" for op in ("add", "mul")] for n in range(313)]
    diffs = [
        {"stage": "aot", "before": old, "after": new, "edits": [], "places": []}
        for old, new in texts
    ]
    members = [{**cell, "diff": cell["diffs"][0]} for cell in cells[:32]]
    group = {"severity": "change", "title": "a", "also": [], "example": members[0]}
    data = {"torch": [], "update": False, "exit_status": 1, "cells": cells, "diffs": diffs}
    page = tmp_path / "large.html"
    page.write_text(render({**data, "groups": [{**group, "members": members}]}), encoding="utf-8")
    browser.get(page.as_uri())
    assert find(browser, "#shown").text == "5008 cells in 313 cases"
    assert len(browser.find_elements("css selector", "td[tabindex]")) == 1
    find(browser, "td[tabindex]").send_keys(Keys.CONTROL, Keys.END)
    press(browser, Keys.ENTER)
    assert "aten.mul(x, 312)" in find(browser, "#detail").text
    press(browser, Keys.ESCAPE)
    find(browser, "[data-group]").send_keys(Keys.ENTER)
    assert find(browser, "#shown").text == "32 cells in 2 cases"

    backgrounds = set()
    for scheme in ("dark", "light"):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
        backgrounds.add(find(browser, "body").value_of_css_property("background-color"))
    assert len(backgrounds) == 2


DEEP = """
def third_is_wrong(graph, examples):
    graph.graph.find_nodes(op="call_method", target="tanh")[2].target = "sigmoid"
    graph.recompile()
    return graph

@case(inputs=lambda: (torch.randn(4, 8), torch.randn(8, 8)), backend=third_is_wrong,
      modes="static-v2-default", golden=False)
def deep(x, w):
    for _ in range(5):
        x = x.tanh() @ w
    return x
"""


def test_the_distance_along_the_depth(project, browser):
    project.write("cases/deep.py", DEEP)
    project.run("--harness-report=report.html", "--harness-no-blame").assert_outcomes(failed=1)
    browser.get((project.root / "report.html").as_uri())
    dots = find(browser, "svg.depths").find_elements("css selector", "circle")
    assert [each.get_attribute("class") for each in dots] == [None, None, "first", None, None]
    assert min(dots, key=lambda each: each.location["y"]) == dots[2]
