"""What the report, the page and `fed status` say of a study."""

import re

import pytest
from studies import HEAD, Page, study

from oarlock import charts
from oarlock.cli.fed_printing import status_text
from oarlock.federation.report import document, live

pytestmark = pytest.mark.unit


def report(found):
    return Page(document.html(found, "study"))


def views(found):
    """The text of all three."""
    pages = (report(found), Page(live.html(found, "study")))
    return [
        status_text(found),
        *(" ".join(text for name, text in each.text.items() if name) for each in pages),
    ]


def test_best_is_compared_with_best_and_last_with_last():
    header = ["site", "alone", "federated", "result", "centralised"]
    assert report(study()).rows["worth"][:8] == [
        header,
        ["north | 100 samples", "0.7 | round 3", "0.8", "better | +0.1", "0.85"],
        ["south | 101 samples", "0.9 | round 3", "0.81", "worse | -0.09", "0.85"],
        ["west | 102 samples", "0.82 | round 3", "0.82", "the same", "0.85"],
        header,
        ["north | 100 samples", "0.6", "0.75", "better | +0.15", "0.85"],
        ["south | 101 samples", "0.6", "0.76", "better | +0.16", "0.85"],
        ["west | 102 samples", "0.6", "0.77", "better | +0.17", "0.85"],
    ]
    assert "chosen on the same validation data" in report(study()).text["worth"]


@pytest.mark.parametrize(("direction", "loser"), [("max", "south"), ("min", "north")])
def test_a_site_that_federation_did_not_help_is_named(direction, loser):
    found = study()
    found["best"]["direction"] = direction
    for text in views(found):
        assert "beat training alone at 1 of 3 sites" in text
        assert f"did not help {loser}: the site's own model did better" in text
        assert "did not help west: both models did equally well" in text


def test_a_site_without_both_scores_counts_for_neither_side():
    found = study()
    del found["baselines"]["alone"]["south"]
    found["lines"][3]["silos"]["west"]["auc"] = None
    for text in views(found):
        assert (
            "at 1 of 1 site." in text and "No comparison for south, west" in text and "not help" not in text
        )


def test_a_wide_cross_site_matrix_is_summed_up_by_row():
    rows = report(study([f"s{place}" for place in range(11)])).rows["worth"]
    assert rows[-11] == ["s0", "0.7", "0.5055 | over 10 sites", "0.501 | at s1"]


def test_a_pooled_metric_says_whom_it_covers():
    found = study()
    last = found["lines"][-1]
    del last["silos"]["north"]
    last["silos"]["south"]["auc"] = None
    last |= {"samples": 203, "absent": ["north"], "without": {"auc": ["south"]}, "averaged": ["auc"]}
    for text in views(found):
        assert (
            "Pooled over south, west (203 samples). No metrics from north. The pooled auc is without south, "
            "where it was not finite. The pooled auc is only the mean of the silos' values."
        ) in text
    assert report(found).rows["sites"][-3:] == [
        ["south", "101", "not finite", "0.25"],
        ["west", "102", "0.77", "0.25"],
        ["north | no metrics", "-", "-", "-"],
    ]
    assert "but fewer (down to 1 silo) in round 4." in report(found).text["curves"]


def test_all_views_have_alarms_refusals_certificates_the_ending_and_the_audit_head():
    for text in views(study()):
        for part in (
            "south: its invite was used again (2026-03-01 09:30 UTC, from 192.0.2.7)",
            "auc has not improved in 2 rounds",
            "Best round: 2, with auc 0.81",
            "the noise is below its minimum (setting: sample_noise)",
            "its task differs: its file differs",
            "3 times",
            "its key is not on the roster",
            HEAD,
        ):
            assert part in text
        assert re.search(r"Certificate expiring: north \([^)]+\)\.", text)
    assert status_text(study()).startswith("ALARM") and "<title>ALARM" in live.html(study(), "study")


def test_a_broken_audit_log_is_an_alarm_and_a_quiet_study_has_none():
    found = study() | {"alarms": []}
    assert not any("alarm" in text.lower() for text in views(found))
    found["audit"]["fault"] = "entry 7 was changed"
    assert "entry 7 was changed" in report(found).text["alarms"]
    assert not any("is whole" in text for text in views(found))


def test_each_epsilon_comes_with_its_delta_and_budget_and_no_noise_with_no_guarantee():
    page = report(study())
    assert [row[:5] for row in page.rows["privacy"][1:]] == [
        ["south", "unbounded | its data was in a run without noise", "1e-05", "8", "1.5"],
        ["north", "2", "1e-05", "8 | 25% used", "1.5"],
    ]
    assert "no privacy guarantee, for west" in page.text["privacy"]


def test_an_older_runs_epsilons_are_shown_and_never_called_no_noise():
    found = study() | {"privacy": {"north": [], "south": [], "west": []}}
    found["settings"] |= {"sample_noise": 1.0, "privacy_delta": 1e-6, "privacy_budget": 3.0}
    found["lines"][-2]["silos"]["north"]["sample_epsilon"] = 2.7
    found["lines"][-2]["update_epsilon"] = 4.5
    page = report(found)
    assert page.rows["privacy"][1][:4] == ["north", "2.7", "1e-06", "3 | 90% used"]
    assert "update_epsilon 4.5" in page.text["privacy"] and "No noise" not in page.text["privacy"]


def test_only_the_tasks_metrics_have_curves():
    assert re.findall(r"<h3>(\w+) by round", document.html(study(), "study")) == ["auc", "loss"]


def test_names_stay_text_and_the_report_loads_nothing():
    names = ["<script>", "a&b", "__proto__", '"><img src=x>\x1b[2J\u202e\ud800']
    found, plain = study(names, "</style><svg onload=x>"), study(["a", "b", "c", "d"])
    found["run"] = found["runs"][1]["name"] = names[3]
    for make in (document.html, live.html):
        html = make(found, names[3])
        assert [tag for tag, _ in Page(html).tags] == [tag for tag, _ in Page(make(plain, "x")).tags]
        assert [row[0] for row in Page(html).rows["sites"][2:5]] == names[:3]
        assert html.replace("\n", "").isprintable()
    assert status_text(found).replace("\n", "").isprintable()
    assert not any(tag == "script" or {"src", "href"} & set(each) for tag, each in report(found).tags)
    assert not re.search(r"url\(|@import", document.html(found, "study"))


def test_thousands_of_silos_are_cut_short_with_those_in_trouble_first():
    found = study()
    found["silos"] = {f"part-{n}": {"state": "waiting"} for n in range(3000)} | {"late": {"state": "failed"}}
    page = Page(live.html(found, "study"))
    assert page.rows["silos"][1][:2] == ["late", "failed"] and "And 2,901 more rows" in page.text["silos"]
    assert re.search(r"late +failed\n(part.*\n){49}and 2,951 more", status_text(found))


def test_a_page_of_many_rounds_and_silos_has_as_many_elements_as_one_of_few_rounds():
    silos = [f"s{place}" for place in range(10)]
    few, many = (Page(live.html(study(silos, rounds=rounds), "study")) for rounds in (12, 1200))
    assert abs(len(many.tags) - len(few.tags)) < 20
    assert max(each["d"].count(",") for tag, each in many.tags if tag == "path") <= 1000


@pytest.mark.parametrize(
    "values", [[0.0], [5.0, 5.0], [-1e308, 1e308], [0, 5e-324], [1, 1 + 1e-15], [0.3, 0.6]]
)
def test_any_finite_curve_stays_within_its_chart(values):
    html = charts.chart([charts.Curve("a", list(enumerate(values, 1)), charts.Pen("red"))], "a")
    (path,) = (each["d"] for tag, each in Page(html).tags if tag == "path")
    corners = [float(each) for pair in re.findall(r"(-?[\d.]+),(-?[\d.]+)", path) for each in pair]
    assert len(corners) == 2 * len(values) and all(0 <= each <= 1000 for each in corners)
