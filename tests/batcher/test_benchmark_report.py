"""The benchmark's arithmetic. Nothing here is timed."""

from benchmarks.peers.report import row
from benchmarks.peers.workloads import WORKLOADS

BY_KEY = {workload.key: workload for workload in WORKLOADS}


def cells(key, figures):
    return [cell.strip() for cell in row(BY_KEY[key], figures).split("|")[4:-1]]


def test_rates_are_compared_round_by_round_and_a_shortfall_is_named():
    figures = {
        "Moorage": [30, 60, 45],
        "llama-server": [20, 40, 10],
        "llama-server --spec-default": [40, 80, 60],
        "llama-server --spec-type ngram-simple": [30, 60, 45],
        "Ollama": [10, 20, 15],
    }
    want = ["45 ±33%", "20 ±75%", "15 ±33%", "1.50", "4.00", "0.75", "3.00", "", "", "target, best flags"]
    assert cells("edit", figures) == want


def test_a_round_that_scores_nothing_still_counts():
    assert cells("json", {"Moorage": [0], "llama-server": [1]})[3:] == [
        "0.00",
        "2.50",
        "",
        "",
        "",
        "",
        "target",
    ]
    assert cells("json", {"Moorage": [3, 3, 3], "llama-server": [0, 1, 2]})[3] == "3.00"


def test_for_a_time_less_is_better():
    assert cells("cold", {"Moorage": [400], "Ollama": [800]}) == [
        "400",
        "",
        "800",
        "",
        "",
        "",
        "2.00",
        "",
        "",
        "",
    ]


def test_moorage_with_a_draft_has_its_own_target_and_meets_the_best_flags():
    figures = {
        "Moorage": [17],
        "Moorage with a draft": [17.5],
        "llama-server": [10],
        "llama-server --draft": [14],
    }
    assert cells("one", figures)[3:] == ["1.70", "1.60", "1.25", "", "1.75", "1.80", "its target"]
