"""How bad a medical classifier's mistakes are, and when it does not know.

    report = sevjax.score(probabilities, truth, "chestxray14", labels=names)

Each public name is imported when it is first used, so `import sevjax` is fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sevjax.api.external_validation import evaluate as evaluate
    from sevjax.api.laplace import laplace as laplace
    from sevjax.api.laplace import load_laplace as load_laplace
    from sevjax.api.policies import apply_policy as apply_policy
    from sevjax.api.policies import calibrate as calibrate
    from sevjax.api.runs import load_run as load_run
    from sevjax.api.runs import predict as predict
    from sevjax.bayes.toolkit import mean_field as mean_field
    from sevjax.core.decisions import crm as crm
    from sevjax.core.decisions import decide as decide
    from sevjax.core.decisions import hedged as hedged
    from sevjax.core.hierarchy import Hierarchy as Hierarchy
    from sevjax.core.losses import bce as bce
    from sevjax.core.losses import hxe as hxe
    from sevjax.core.losses import kappa_loss as kappa_loss
    from sevjax.core.losses import soft_labels as soft_labels
    from sevjax.core.losses import tree_bce as tree_bce
    from sevjax.core.marginals import node_marginals as node_marginals
    from sevjax.core.metrics import auroc as auroc
    from sevjax.core.metrics import quadratic_kappa as quadratic_kappa
    from sevjax.core.severity import expected_severity as expected_severity
    from sevjax.core.severity import severity as severity
    from sevjax.core.severity import soe as soe
    from sevjax.errors import InputError as InputError
    from sevjax.experiment.policies import load_policy as load_policy
    from sevjax.policy.policy import Policy as Policy
    from sevjax.reporting.summary import format_summary as format_summary
    from sevjax.scoring.compare_models import compare as compare
    from sevjax.scoring.score_model import score as score
    from sevjax.tables.hierarchies import load_hierarchy as load_hierarchy

_NAMES_BY_MODULE = {
    "api.external_validation": ("evaluate",),
    "api.laplace": ("laplace", "load_laplace"),
    "api.policies": ("apply_policy", "calibrate"),
    "api.runs": ("load_run", "predict"),
    "bayes.toolkit": ("mean_field",),
    "core.decisions": ("crm", "decide", "hedged"),
    "core.hierarchy": ("Hierarchy",),
    "core.losses": ("bce", "hxe", "kappa_loss", "soft_labels", "tree_bce"),
    "core.marginals": ("node_marginals",),
    "core.metrics": ("auroc", "quadratic_kappa"),
    "core.severity": ("expected_severity", "severity", "soe"),
    "errors": ("InputError",),
    "experiment.policies": ("load_policy",),
    "policy.policy": ("Policy",),
    "reporting.summary": ("format_summary",),
    "scoring.compare_models": ("compare",),
    "scoring.score_model": ("score",),
    "tables.hierarchies": ("load_hierarchy",),
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sevjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sevjax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
