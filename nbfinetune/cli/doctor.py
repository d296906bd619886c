"""The command that checks this machine."""

import json
from dataclasses import asdict

import typer

from nbfinetune.api.doctor import examine
from nbfinetune.cli.arguments import AsJson


def doctor(as_json: AsJson = False) -> None:
    """Check versions, GPUs, disk, MLflow, Slurm and the extension. The status is 1 if there is a problem."""
    findings = []
    for topic, finding in examine():
        findings.append({"topic": topic, **asdict(finding)})
        if not as_json:
            fix = f"\n{'':<20}Fix: {finding.fix}" if finding.fix else ""
            print(f"{finding.level:<9}{topic:<11}{finding.text}{fix}", flush=True)
    if as_json:
        print(json.dumps(findings))
    raise typer.Exit(int(any(finding["level"] == "problem" for finding in findings)))
