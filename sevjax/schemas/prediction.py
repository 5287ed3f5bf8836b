"""The predictive distribution of a model, summarized for each example."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prediction:
    """A model's predictive distribution for N examples, L labels and V nodes.

    Attributes:
      probabilities: The label probabilities [N, L], averaged over the weight samples.
      node_marginals: The node marginals [N, V], before recalibration.
      aleatoric: The aleatoric variance [N, L].
      epistemic: The epistemic variance [N, L].
      entropy: The predictive entropy [N].
      mutual_information: The mutual information [N] between the labels and the weights.
      is_sampled: False for a deterministic model, whose epistemic uncertainty is 0.
      feature_distance: The multi-layer Mahalanobis OOD score [N]; see `MahalanobisDetector`.
      last_layer_distance: That score [N] from the head's input alone. A saved model has none.
    """

    probabilities: np.ndarray
    node_marginals: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray
    entropy: np.ndarray
    mutual_information: np.ndarray
    is_sampled: bool = dataclasses.field(metadata={"static": True})
    feature_distance: np.ndarray | None = None
    last_layer_distance: np.ndarray | None = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def take(self, rows: np.ndarray | slice) -> "Prediction":
        return jax.tree.map(lambda values: values[rows], self)
