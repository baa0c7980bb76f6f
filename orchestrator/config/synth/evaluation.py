"""Eval files: those of synth-ai's `eval` command, and those of the scripts before it."""

from orchestrator.config.synth import task_app
from orchestrator.config.synth.endpoints import served_model
from orchestrator.config.synth.ledger import Ledger, is_count, show, within
from orchestrator.config.synth.rewards import ONLY_THE_APP, check_achievements

DEFAULT_TURNS = 10
MAPPED = {
    "environment.url": "task_app_url task_url",
    "environment.env_name": "env_name",
    "environment.policy_name": "policy_name",
    "environment.eval.split": "split",
    "rollout.concurrency": "concurrency",
}
# The scripts take these at the top level, and hand them to the app's policy.
LOOSE_POLICY = "thinking_mode thinking_budget reasoning_effort tool_choice"
DISMISSED = {
    "a task app is found by its URL": "app_id",
    "every rollout is kept in the run folder": "trace_format return_trace trace_db",
    "only synth-ai's hosted service reads it": "metadata",
}
# A script that compares models keeps all its settings under [evaluation].
SCRIPT_ONLY = """
    parallel_episodes timeout_seconds show_progress_bars show_detailed_logging show_final_table
"""


def translate_eval(ledger: Ledger) -> None:
    roots = ["eval", ""] if ledger.entries("eval") else [""]
    tables = [*roots, "rollout"]
    app_policies = [*within(tables, "policy_config"), *within(roots, "policy")]
    policies = [*app_policies, *roots]
    served_model(ledger, policies)
    ledger.put("environment", {"kind": "synth_task_app"})
    ledger.sources["environment"] = roots[0]
    for native, names in MAPPED.items():
        ledger.take(native, *within(tables, names))
    for reason, names in DISMISSED.items():
        ledger.dismiss(within(roots, names), reason)
    ledger.dismiss(within(["evaluation"], SCRIPT_ONLY), "only the script that it is for reads it")
    _seeds(ledger, roots)
    _turns(ledger, tables, policies)
    _sampling(ledger, policies)
    task_app.unsupported_policy(ledger, policies)
    app_environments, difficulty = within(tables, "env_config"), within(tables, "difficulty")
    task_app.forward(ledger, "environment.env_config", app_environments, difficulty)
    task_app.forward(ledger, "environment.policy_config", app_policies, within(roots, LOOSE_POLICY))
    _difficulties(ledger)
    check_achievements(ledger)
    ledger.forgo(
        within(roots, "judge judges"),
        f"no judge is asked, as {ONLY_THE_APP}",
        "grade in the app",
        settled_by=task_app.TASK_APP,
    )


def _difficulties(ledger: Ledger) -> None:
    key, native = "evaluation.difficulties", "environment.env_config.difficulty"
    listed = ledger.get(key)
    if isinstance(listed, list) and len(listed) == 1 and ledger.written(native) is None:
        ledger.put(native, listed[0], key)
    else:
        fix = f"run each with `--set {native}=NAME`"
        ledger.forgo([key], "a run has one difficulty", fix, settled_by=[native])


def _seeds(ledger: Ledger, roots: list[str]) -> None:
    seeds, starts = within(roots, "seeds"), within(roots, "seed_start")
    counts = [*within(roots, "num_episodes"), "evaluation.trajectories_per_condition"]
    listed = task_app.listed_seeds(ledger, *seeds)
    if ledger.given(*seeds):
        reason = "`seeds` names the tasks" + (f", {listed} of them" if listed else "")
        ledger.forgo(counts, reason, idle=[listed], settled_by=["environment.eval"])
        ledger.forgo(starts, reason, settled_by=["environment.eval"])
        return
    ledger.take("environment.eval.first_seed", *starts)
    if ledger.take("environment.eval.count", *counts) is None:
        message = f'`{seeds[0]}` is missing; list the tasks, or give a range such as "0-99"'
        ledger.report(seeds[0], message, settled_by=["environment.eval", "evaluation.instances"])


def _turns(ledger: Ledger, tables: list[str], policies: list[str]) -> None:
    native = "rollout.max_turns"
    limits = ledger.given(*within([*tables, *policies, "evaluation"], "max_turns"))
    calls = ledger.given(*within(policies, "max_llm_calls"))
    if binding := task_app.turns_in_ops(ledger, within(tables, "ops")) | calls:
        ledger.put(native, ledger.choose(native, binding | limits, "warning"))
        return
    turns = ledger.take(native, *limits, default=DEFAULT_TURNS)
    if is_count(turns) and turns != DEFAULT_TURNS and ledger.given(*within(tables[:-1], "app_id")):
        message = (
            f"is {show(turns)} and applies here, though synth-ai's eval command ignores it and "
            f"plays {DEFAULT_TURNS} turns; set `policy_config.max_llm_calls`, which both obey"
        )
        ledger.report(ledger.sources[native], message, "warning", settled_by=[native])


def _sampling(ledger: Ledger, policies: list[str]) -> None:
    for name, spellings, default in task_app.SAMPLING:
        native, stated = f"evaluation.{name}", ledger.given(*within(policies, spellings))
        if name == "top_p" and ledger.written("evaluation.temperature") == 0:
            ledger.dismiss(stated, "it has no effect at temperature 0")
        elif (value := ledger.choose(native, stated, "warning") if stated else default) is not None:
            ledger.put(native, value)
