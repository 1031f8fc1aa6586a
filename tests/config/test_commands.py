"""`moorage config`, as a user runs it. Planning preloads on cards is tested with the planner."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import trustme

from moorage.sdk.testing import run_cli
from tests.library.samples import write_gguf

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["laptop", "workstation", "team", "container"])
def test_each_example_passes_before_its_models_are_pulled(tmp_path, name):
    issued = trustme.CA().issue_cert("localhost")
    issued.private_key_pem.write_to_path(tmp_path / "server.key")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "server.crt")
    (tmp_path / "keys.txt").write_text("secret")
    config = (EXAMPLES / f"deployments/{name}.toml").read_text()
    checked = run_cli("config", "check", home=tmp_path, config=config, env={"MOORAGE_API_KEYS": "secret"})
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert checked.stdout.endswith("No faults.\n")


def test_a_bad_file_fails_with_its_line(tmp_path):
    checked = run_cli("config", "check", home=tmp_path, config="[models.a]\nctx = 1")
    assert checked.returncode == 1
    assert 'line 2: unknown key "ctx" in [models.a]. Did you mean "context"?' in checked.stderr


@pytest.mark.parametrize(("pulls", "preloaded"), [("true", "notice"), ("false", "fault")])
def test_a_missing_model_is_a_fault_unless_it_can_wait_to_be_pulled(tmp_path, pulls, preloaded):
    models = "[models]\nlater = {}\nfile.source = './gone.gguf'\nearly.preload = true"
    config = f"server.pull_models = {pulls}\n{models}"
    checked = run_cli("config", "check", "--json", home=tmp_path, config=config, env={"USE_GPU": "1"})
    report = json.loads(checked.stdout)
    assert (checked.returncode, report["ok"]) == (1, False)
    assert [(problem["code"], problem["severity"]) for problem in report["problems"]] == [
        ("unknown_setting", "notice"),
        ("model_missing", "notice"),
        ("model_missing", "fault"),
        ("model_missing", preloaded),
    ]


def test_a_mistyped_file_is_a_fault_that_names_its_model(tmp_path):
    here = json.dumps(str(write_gguf(tmp_path / "here.gguf")))
    config = f"[models]\na.source = 'models/typo.gguf'\nb = {{ source = {here}, projector = 'typo.gguf' }}"
    checked = run_cli("config", "check", home=tmp_path, config=config)
    assert checked.returncode == 1
    for name in "ab":
        assert f"fault model_missing: [models.{name}]: There is no file" in checked.stdout


def test_the_schema_is_a_json_schema(tmp_path):
    schema = json.loads(run_cli("config", "schema", home=tmp_path).stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    assert "workers" in schema["properties"]["plugins"]["properties"]["rpc"]["properties"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_has_no_complaint_about_the_unit(tmp_path):
    unit = (EXAMPLES / "deployments/moorage.service").read_text()
    for program in ("/opt/moorage/bin/moorage", "/bin/kill"):  # it insists that they exist
        unit = unit.replace(program, sys.executable)
    (path := tmp_path / "moorage.service").write_text(unit)
    verified = subprocess.run(
        ["systemd-analyze", "verify", path], capture_output=True, text=True, check=False
    )
    assert verified.returncode == 0, verified.stderr
    assert path.name not in verified.stderr
