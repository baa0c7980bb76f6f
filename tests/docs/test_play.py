"""The manual's transcript is what `rlrun play` prints, and its SQL agent works and is confined."""

import json

import pytest

from tests.configs import write
from tests.docs import programs
from tests.docs.pages import example
from tests.project import rlrun


def test_the_transcript_is_what_is_printed(tmp_path):
    write(tmp_path / "guessing.py", programs.GAME)
    config = write(tmp_path / "c.toml", example("reference/environments.md", "./guessing.py"))
    result = rlrun("play", config, "--script", write(tmp_path / "moves.txt", "8\n13"))
    assert result.stdout == example("reference/play.md", "== result")


@pytest.fixture
def run_queries(tmp_path):
    write(tmp_path / "shop.py", programs.SQL_AGENT)
    config = write(tmp_path / "config.toml", example("how-to/sql-agent.md", "./shop.py:Shop"))

    def run(*queries):
        script = tmp_path / "script.json"
        script.write_text(json.dumps([*(f"/sql {each}" for each in queries), "Done."]))
        rollout = json.loads(rlrun("play", config, "--script", script, "--json").stdout)
        results = [each["content"] for each in rollout["messages"] if each["role"] == "tool"]
        return rollout["grade"]["reward"], results

    return run


def test_the_sql_agent_is_graded_on_the_state_that_it_leaves(run_queries):
    reward, (name,) = run_queries("SELECT customer FROM orders WHERE id = 12")
    update = f"UPDATE orders SET status = 'cancelled' WHERE customer = '{name[3:6]}'"
    right = f"{update} AND status = 'open'"
    assert reward == 0
    assert run_queries("UPDATE orders SET status = 'cancelled'")[0] == 0
    assert run_queries(right, "INSERT INTO orders VALUES (13, 'Eve', 'open')")[0] == 0
    reward, results = run_queries("SELEC", right, "SELECT status FROM orders WHERE id = 12")
    assert (reward, results[0][:6], results[2]) == (1, "Error:", "[('cancelled',)]")


def test_the_models_queries_reach_no_file_and_all_end(run_queries, tmp_path):
    endless = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT max(n) FROM c"
    refused = {
        f"ATTACH '{tmp_path}/attached.db' AS other": "not authorized",
        f"VACUUM INTO '{tmp_path}/copy.db'": "authorization denied",
        f"PRAGMA temp_store_directory = '{tmp_path}'": "not authorized",
        f"SELECT load_extension('{tmp_path}/extension')": "not authorized",
        "DROP TABLE orders": "not authorized",
        "SELECT zeroblob(1e9)": "string or blob too big",
        endless: "interrupted",
    }
    assert run_queries(*refused) == (0, [f"Error: {each}" for each in refused.values()])
    assert list(tmp_path.glob("*.db")) == []
