"""Each alert has a runbook entry, and tests for promtool, which the cluster's tests run."""

from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
(GROUP,) = yaml.safe_load((ROOT / "charts/kvcairn/files/alerts.yaml").read_text())["groups"]
SICK, HEALTHY = yaml.safe_load((ROOT / "tests/system/kubernetes/alerts.test.yaml").read_text())["tests"]


@pytest.mark.parametrize("rule", GROUP["rules"], ids=lambda rule: rule["alert"])
def test_an_alert_has_a_runbook_entry_and_is_tested_firing_and_silent(rule):
    name = rule["alert"]
    page, anchor = rule["annotations"]["runbook"].split("#")
    assert anchor == name.lower() and f"\n### {name}\n" in (ROOT / page).read_text()
    assert any(test["alertname"] == name and test["exp_alerts"] for test in SICK["alert_rule_test"])
    assert any(test["alertname"] == name and not test["exp_alerts"] for test in HEALTHY["alert_rule_test"])
