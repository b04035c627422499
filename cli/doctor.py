"""`doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from watchnext.cli.app import WorkspaceOption, app, command_line


@app.command()
def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Try each configured store, and say what to fix."""
    import json
    from dataclasses import asdict

    from watchnext.core.workspace import Workspace
    from watchnext.flows.doctor import examine

    findings = []
    for finding in examine(Workspace.open(workspace)):
        findings.append(finding)
        if not as_json:
            typer.echo(f"{finding.state:<8} {finding.store:<9} {finding.message}")
    failed = [finding.store for finding in findings if finding.state == "failed"]
    if as_json:
        typer.echo(json.dumps(list(map(asdict, findings)), indent=1))
    elif failed:
        typer.echo(f"Next: mend {', '.join(failed)}, then {command_line('doctor', workspace)}")
    else:
        typer.echo(f"Every store answers.\nNext: {command_line('status', workspace)}")
    raise typer.Exit(2 if failed else 0)
