"""What `fed.status` returns for an eventful study, and a reader for the HTML that is made of it."""

import time
from html.parser import HTMLParser

WHEN = "2026-03-01T09:30:00+00:00"
HEAD = "9f" * 32


def _lines(silos, metric, rounds):
    for number in range(1, rounds + 1):
        level = 0.8 - 0.05 * abs(number - 2) / max(1, rounds - 2)  # round 2 is the best
        scores = {
            name: {"samples": 100 + place, "loss": 1 / number, metric: level + (place % 5) / 100}
            for place, name in enumerate(silos)
        }
        timeline = {"receive": 0.1, "train": 2.0, "send": 0.3, "wait": 0.5}
        cost = {
            "weight": 1.0,
            "bytes_down": 2000,
            "bytes_up": 1000,
            "seconds": timeline,
            "sample_epsilon": 1.5,
        }
        common = {
            "round": number,
            "step": number,
            "samples": sum(each["samples"] for each in scores.values()),
        }
        yield common | {
            "split": "train",
            "loss": 0.9 / number,
            "sample_epsilon": 1.5,
            "seconds": 2.9,
            "bytes_down": 2000 * len(silos),
            "bytes_up": 1000 * len(silos),
            "absent": [],
            "silos": {name: {"samples": 400, "loss": 0.9 / number} | cost for name in silos},
        }
        yield common | {
            "split": "val",
            "on": "silos",
            "loss": 1 / number,
            metric: level + 0.01,
            "silos": scores,
        }


def study(silos=("north", "south", "west"), metric="auc", rounds=4):
    """At its best round the federation scores 0.80, 0.81 and 0.82, at its last 0.05 less."""
    first, second, third = silos[:3]

    def scores(place, value):
        return {"samples": 100 + place, "loss": 0.6, metric: value}

    alone = {
        name: {
            "best": scores(place, (0.7, 0.9, 0.82)[place % 3]),
            "last": scores(place, 0.6),
            "best_round": 3,
        }
        for place, name in enumerate(silos)
    }
    together = {name: scores(place, 0.85) for place, name in enumerate(silos)}
    best = {"round": 2, "metric": metric, "direction": "max", "value": 0.81, "on": "silos"}
    run = {
        "state": "finished",
        "algorithm": "fedavg",
        "rounds_done": rounds,
        "rounds": rounds + 6,
        "best": best,
    }
    run["ending"] = f"{metric} has not improved in 2 rounds"
    member = {"state": "finished", "last_counted": rounds, "layout": "one process", "system": "Linux x86_64"}
    member |= {"usage": {"cpu": 40, "memory": 2e9, "memory_total": 8e9}, "certificate_expires": None}
    members = {name: dict(member) for name in silos}
    members[first] |= {
        "certificate_expires": time.time() + 29 * 86400,
        "task_differences": ["its file differs"],
    }
    members[second] |= {
        "certificate_expires": time.time() + 31 * 86400,
        "usage": None,
        "system": "",
        "layout": "",
    }
    members[third] |= {
        "state": "refuses",
        "note": "the noise is below its minimum",
        "setting": "sample_noise",
    }
    account = {"name": "sample_epsilon", "this_run": 1.5, "delta": 1e-5, "budget": 8.0, "noise_at": "silo"}
    privacy = {name: [account | {"epsilon": 2.0}] for name in silos}
    lines = list(_lines(silos, metric, rounds))
    for line in lines[::2]:
        del line["silos"][third]["sample_epsilon"]
    declined = {"time": WHEN, "silo": third, "event": "declined", "reason": "too little noise"}
    return run | {
        "time": 0,
        "hindrance": None,
        "page": None,
        "run": "second",
        "folder": ".",
        "task": "table",
        "runs": [run | {"name": None, "best": None}, run | {"name": "second"}],
        "kept": [2, rounds],
        "settings": {"rounds": rounds + 6, "lr": 0.01, "secure_aggregation": True, "quorum": None},
        "given": ["rounds", "secure_aggregation"],
        "measures": ["secure aggregation", "DP-SGD with noise 1.0"],
        "local_tensors": ["norm.weight", "norm.bias"],
        "silos": members,
        "alarms": [
            {"time": WHEN, "silo": second, "reason": "its invite was used again", "address": "192.0.2.7"}
        ],
        "refusals": [
            {"time": WHEN, "silo": None, "event": "denied", "reason": "its key is not on the roster"},
            *[declined | {"setting": "sample_noise"}] * 3,
        ],
        "audit": {"entries": 31, "head": HEAD, "fault": None},
        "lines": lines,
        "privacy": privacy | {second: [account | {"epsilon": None}], third: []},
        "baselines": {
            "alone": alone,
            "pooled": {
                **{"best": together, "last": together, "best_round": 4},
                "overall": dict.fromkeys(("best", "last"), scores(203, 0.85)),
            },
            "cross": {
                name: {
                    at: scores(place, 0.7 if at == name else 0.5 + place / 1000)
                    for place, at in enumerate(silos)
                }
                for name in silos
            },
        },
        "check": {
            "time": WHEN,
            "table": [
                ["", *silos],
                ["samples", *["400"] * len(silos)],
                ["age", *["61.2 ± 9.1"] * len(silos)],
            ],
            "findings": [
                {"silo": second, "text": "glucose is 18 times that of the others", "is_fault": False}
            ],
            "dry_steps": {name: {"seconds": 0.2, "loss": 0.69, "failure": None} for name in silos},
        },
    }


class Page(HTMLParser):
    """The elements of a page, and by the id of each section its text and its tables' rows."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.rows, self._section, self._cell = [], {}, {}, None, False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag in ("section", "header"):
            self._section = dict(attributes).get("id", tag)
        elif tag == "tr":
            self.rows.setdefault(self._section, []).append([])
        elif tag in ("td", "th"):
            self._cell = True
            self.rows[self._section][-1].append("")
        elif tag == "small":
            self.handle_data("| ")

    def handle_endtag(self, tag):
        self._cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text[self._section] = self.text.get(self._section, "") + data
        if self._cell:
            self.rows[self._section][-1][-1] += data
