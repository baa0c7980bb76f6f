"""How much an RL job samples for a step, which a file states in several ways, and how often."""

from orchestrator.config.findings import Severity
from orchestrator.config.synth.ledger import Ledger, is_count

PROMPTS, GROUP = "rollout.prompts_per_step", "rollout.group_size"
FACTORS = ("training.batch_size", "training.group_size")
PER_BATCH, PER_ITERATION = "rollout.episodes_per_batch", "data.episodes_per_iteration"


def batch(ledger: Ledger) -> None:
    prompts = ledger.require(PROMPTS, FACTORS[0], fix="set how many prompts a step has")
    group = ledger.require(GROUP, FACTORS[1], fix="set how many rollouts a prompt gets")
    per_batch, per_iteration = ledger.count(PER_BATCH), ledger.count(PER_ITERATION)
    batches = ledger.count("rollout.batches_per_step") or 1
    ledger.dismiss([PER_BATCH, PER_ITERATION], "a step has batch_size x group_size episodes")
    ledger.forgo(
        ["rollout.batches_per_step"],
        "a step samples one batch",
        "set it to 1, and raise `training.batch_size` for larger steps",
        idle=[1],
        settled_by=[PROMPTS],
    )
    if not (is_count(prompts) and is_count(group)):
        return
    size = prompts * group

    def report(key: str, fault: str, is_firm: bool) -> None:
        message = (
            f"is {ledger.get(key)}, {fault} batch_size x group_size = {prompts} x {group} = "
            f"{size}, which is what a step samples; set it to {size}, or change those two"
        )
        severity: Severity = "error" if is_firm else "warning"
        ledger.report(key, message, severity, related=FACTORS, settled_by=[PROMPTS, GROUP])

    if per_batch and per_batch != size:
        # Many files count prompts here, which is an innocent reading of a small number.
        is_firm = per_batch < group and prompts not in (per_batch, per_batch * batches)
        report(
            PER_BATCH, f"less than one group of {group}, let alone" if is_firm else "not", is_firm
        )
    if per_iteration and per_iteration not in (size, size * batches):
        is_firm = per_iteration < size
        report(PER_ITERATION, "less than" if is_firm else "more than", is_firm)


def steps(ledger: Ledger) -> None:
    native, keys = "training.steps", ("training.iterations_per_epoch", "training.num_epochs")
    iterations, epochs = map(ledger.count, keys)
    if iterations:
        ledger.put(native, iterations * (epochs or 1), *ledger.given(*keys))
    elif ledger.get(keys[0]) is None:
        ledger.report_missing(keys[0], native, "set it, or the native default applies", "warning")
    ledger.dismiss(keys[1], f"there is no `{keys[0]}` to multiply it by")
    ledger.forgo(["training.num_episodes"], "a run's length is given in steps", settled_by=[native])
    # An iteration is one update at the stated rate; natively, gspo makes four and the rate decays.
    ledger.put("training.updates_per_step", 1)
    ledger.put("training.schedule", "constant")
    ledger.forgo(
        ["training.gradient_accumulation_steps"],
        "each step's whole batch makes one update",
        "set it to 1, and raise `training.batch_size` for larger updates",
        idle=[1],
        settled_by=[PROMPTS, "training.updates_per_step"],
    )
