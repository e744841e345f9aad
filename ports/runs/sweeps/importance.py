"""How much each setting mattered in a sweep."""

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from ports.runs.sweeps.folder import Results

MIN_TRIALS = 4
TOP_SHARE = 0.25  # Optuna's tenth is one or two trials of a small sweep


def importance(results: Results) -> dict[str, float]:
    """PED-ANOVA's shares, largest first; none if the trials are too few or all tie."""
    trials = [trial for trial in results.trials if trial.state in ("complete", "pruned")]
    sign = -1 if results.goal == "maximize" else 1
    # Only the order counts. Pruned trials come last, and the sooner pruned the worse.
    scores = [
        (0 if t.state == "complete" else 1 / len(t.curve), sign * t.curve[-1]) for t in trials
    ]
    ranks = {score: rank for rank, score in enumerate(sorted(set(scores)))}
    if len(trials) < MIN_TRIALS or len(ranks) == 1:
        return {}
    spaces: dict[str, BaseDistribution] = {}
    for name in results.swept:
        seen = sorted({trial.settings[name] for trial in trials})
        if isinstance(seen[0], str):
            spaces[name] = CategoricalDistribution(seen)
        else:
            spaces[name] = FloatDistribution(seen[0], float(seen[-1]), name in results.log_scale)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study()
    study.add_trials(
        optuna.create_trial(params=trial.settings, distributions=spaces, value=ranks[score])
        for trial, score in zip(trials, scores, strict=True)
    )
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=TOP_SHARE)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)
