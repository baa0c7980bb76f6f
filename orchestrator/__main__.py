from orchestrator.cli.app import app

app(prog_name="rlrun")
