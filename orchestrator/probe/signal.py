"""Says which groups a stage could learn from, and which replies pass, by the stage's own rules."""

from orchestrator.algorithms.rejection_sampling import Candidate, PassRule, SeenScores
from orchestrator.config.section import RowFile
from orchestrator.config.stages import StageConfig
from orchestrator.probe.stage import Sample, StageProbe
from orchestrator.records import Group, Rollout
from orchestrator.stages.generate import GenerateStage
from orchestrator.stages.rl import RlStage


def groups_with_signal(stage: StageProbe, sample: Sample) -> list[bool] | None:
    """For a `generate` stage, those are the groups that give it a row. Returns None if the stage
    does not learn from these rewards."""
    spec, settings, groups = stage.resources.stage, stage.settings, sample.groups
    if not (groups and sample.is_training and sample.config and sample.config.has_rewards):
        return None
    if isinstance(spec, GenerateStage):
        return _groups_with_rows(spec, stage, sample)
    if not isinstance(spec, RlStage) or not stage.job.trains:
        return [each.has_signal for each in groups] if sample.group_size > 1 else None
    masks = settings.algorithm.mask_truncated
    is_kept = [not all(masks and each.truncated for each in group.rollouts) for group in groups]
    if settings.algorithm.critic:  # it compares a lone rollout with those of other tasks
        if sample.group_size == 1:
            groups = [Group(sample.rollouts)] * len(groups)
        return [kept and group.has_signal for kept, group in zip(is_kept, groups, strict=True)]
    if not spec.compares_rollouts(settings):
        return None
    from orchestrator.algorithms.policy_gradient import group_comparison  # imports torch

    source = group_comparison(settings)
    return [
        kept and any(map(source.has_signal, group.by_seat()))
        for kept, group in zip(is_kept, groups, strict=True)
    ]


def needs_signal(stage: StageProbe) -> bool:
    """Whether the job is wasted without signal. A teacher or a user's method may do without."""
    spec: StageConfig = stage.resources.stage
    return bool(stage.job.produces) and type(spec) in (RlStage, GenerateStage)


def passes(stage: StageProbe, sample: Sample) -> list[list[bool]] | None:
    """Whether each scored reply of each group is right. None if the rewards only rank replies."""
    if (rule := _pass_rule(stage, sample)).only_ranks:
        return None
    return [[rule.passes(_candidate(r)) for r in g.scored] for g in sample.groups if g.scored]


def _pass_rule(stage: StageProbe, sample: Sample) -> PassRule:
    spec, settings, seen = stage.resources.stage, stage.settings, SeenScores()
    for rollout in sample.rollouts:
        seen.add(_candidate(rollout))
    if isinstance(spec, GenerateStage) and sample.config:
        return spec.pass_rule(settings, sample.config, seen)
    measurement = dict(settings.evaluation.measurements()).get(sample.table, settings.evaluation)
    if not sample.config or (measurement.pass_reward != 1 and sample.config.has_absolute_rewards):
        return PassRule(measurement.pass_reward)
    return PassRule.inferred(sample.config, seen)


def _groups_with_rows(spec: GenerateStage, stage: StageProbe, sample: Sample) -> list[bool] | None:
    read = spec.files_read(stage.resources.run.written_config, stage.job.name)
    if read == {RowFile.TASKS} or (spec.filters_tasks and not read):
        return None
    rule = _pass_rule(stage, sample)

    def is_kept(rollout: Rollout) -> bool:
        is_cut_off = rollout.truncated or rollout.stop_reason == "max_turns"
        return rule.passes(_candidate(rollout)) and (spec.keep_cut_off or not is_cut_off)

    return [
        any(map(is_kept, group.rollouts)) and (group.has_signal or RowFile.PAIRS not in read)
        for group in sample.groups
    ]


def _candidate(rollout: Rollout) -> Candidate:
    return Candidate(rollout, positions=[], token_ids=[])  # only its scores are read
