"""The status page as it is served, and both it and the report in a real browser."""

import http.client
import re
from pathlib import Path

import pytest
from browser import Browser, needs_chromium
from federations import passes
from harness import wait_until
from studies import Page, study

from oarlock import fed
from oarlock.federation.coordinator import page
from oarlock.federation.report import document


def get(url, path="/", method="GET", **headers):
    connection = http.client.HTTPConnection(url.split("/")[2])
    connection.request(method, path, headers={key.replace("_", "-"): each for key, each in headers.items()})
    answer = connection.getresponse()
    return answer.status, answer.read().decode(), answer.headers


def test_the_page_of_a_run_that_has_not_started_is_read_only_and_answers_only_to_loopback_names():
    fed.init("f", "a,b")
    with page.served(Path("f"), None) as url:
        code, html, headers = get(url)
        assert code == 200 and "default-src 'none'" in headers["Content-Security-Policy"]
        assert Page(html).rows["silos"] == [["silo", "state"], ["a", "invited"], ["b", "invited"]]
        assert get(url, If_None_Match=headers["ETag"])[:2] == (304, "")
        assert '"state": "not started"' in get(url, "/status.json")[1]
        for path in ("/", "/status.json"):
            assert (get(url, path, "POST")[0], get(url, path, Host="rebound.invalid")[0]) == (405, 403)
        for path in ("/federation.json", "/?run=none", "/?run=..", "/status.json?run=../f", "/?run=%00"):
            assert get(url, path)[0] == 404


@pytest.mark.unit
def test_viewers_share_one_reading_of_the_folder(monkeypatch):
    readings = []
    monkeypatch.setattr(page, "status", lambda folder, run: readings.append(run) or study())
    monkeypatch.setattr(page, "_REST", 1e9)
    with page.served(Path(), None, "second") as url:
        links = [each["href"] for tag, each in Page(get(url)[1]).tags if tag == "a"]
        assert [get(url, f"/{link}")[0] for link in links * 3] == [200] * 6
    assert readings == ["second", ""]


@pytest.mark.slow
@needs_chromium
def test_a_refresh_keeps_folds_and_scroll_and_nothing_overflows_a_narrow_screen(monkeypatch):
    names = ["<script>", "a&b", "__proto__", "W" * 60, *(f"s{place}" for place in range(8))]
    shown = [study(names, "<img src=x>" + "m" * 50) | {"alarms": []}]
    monkeypatch.setattr(page, "status", lambda folder, run: shown[-1])
    monkeypatch.setattr(page, "_REST", 0)
    Path("report.html").write_text(
        '<!doctype html><meta charset="utf-8">' + document.html(shown[0], names[3])
    )
    fits = """[...document.querySelectorAll("details")].forEach((each) => each.open = true);
        [document.documentElement.scrollWidth <= innerWidth, [...document.querySelectorAll("figure")].map(
            (each) => each.clientWidth - each.querySelector("[role=img]").clientWidth < 80)]"""
    with Browser() as browser:
        with page.served(Path(), None) as url:
            for address in (Path("report.html").resolve().as_uri(), url):
                browser.open(address)
                for width in (1400, 380):
                    browser.resize(width)
                    assert browser.value(fits) == [True, [True, True]]
            browser.value('document.querySelector("#silos .scrolls").scrollTop = 200')
            shown.append(study(names, "auc", rounds=5) | {"baselines": None})
            browser.value("refresh()")
            assert browser.value('[timings.open, document.querySelector("#silos .scrolls").scrollTop]') == [
                True,
                200,
            ]
            updated = browser.value('document.querySelector("main").outerHTML').replace(' open=""', "")
            assert (
                Page(updated).rows == Page(get(url)[1]).rows
                and browser.value("document.title.slice(0, 5)") == "ALARM"
            )
            assert Page(updated).tags[1:] == Page(get(url)[1].partition("<main>")[2]).tags
            assert browser.value("Math.abs(alarms.getBoundingClientRect().top) < 20")
            assert not browser.complaints()
        browser.value("refresh()")
        assert "has finished or stopped" in browser.value("offline.textContent")


@pytest.mark.slow
def test_the_page_shows_a_running_federations_silos_rounds_and_curves(federation, monkeypatch):
    monkeypatch.setattr("oarlock.federation.silo.machine.description", lambda device: "<img src=x>")
    Path("a.hold-7").touch()
    made = federation("a,b")
    made.serve("Site", rounds=5, batch_size=4)
    made.join("a", "Site", set={"watched": "a"}), made.join("b", "Site", set={"site": 1})
    wait_until(lambda: passes("a") == 7 and fed.status("f")["page"])
    url = fed.status("f")["page"]
    wait_until(lambda: re.search(r"3 of 5 rounds.*Validation of round 3.*>training<.*>\d+%<", get(url)[1]))
    shown = Page(get(url)[1])
    line = next(each for each in fed.status("f")["lines"] if each.get("on") == "silos" and each["round"] == 3)
    assert shown.rows["sites"][-2:] == [
        [name, samples, *(f"{line['silos'][name][metric]:.4g}" for metric in shown.rows["sites"][0][2:])]
        for name, samples in (("a", "3"), ("b", "4"))
    ]
    assert "accuracy by round" in shown.text["curves"] and shown.rows["details"][1][-1] == "<img src=x>"
    assert sum(each.get("class") == "bar" for _, each in shown.tags) == 6
