"""How much each setting mattered in a sweep."""

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from ports.runs.sweeps.folder import Results

MIN_TRIALS = 4
TOP_SHARE = 0.25  # Optuna's tenth is one or two trials of a small sweep


def importance(results: Results) -> dict[str, float]:
    """PED-ANOVA's shares, largest first; none if the complete trials are too few or all tie."""
    trials = results.ranked
    if len(trials) < MIN_TRIALS or trials[0].value == trials[-1].value:
        return {}
    spaces: dict[str, BaseDistribution] = {}
    for name in results.swept:
        seen = sorted({trial.settings[name] for trial in trials})
        if isinstance(seen[0], str):
            spaces[name] = CategoricalDistribution(seen)
        else:
            spaces[name] = FloatDistribution(seen[0], float(seen[-1]), name in results.log_scale)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction=results.goal)
    study.add_trials(
        optuna.create_trial(params=trial.settings, distributions=spaces, value=trial.value)
        for trial in trials
    )
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=TOP_SHARE)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)
