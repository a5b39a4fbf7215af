"""Federated learning for crop disease.

    import fedleaf

    results = fedleaf.simulate(["photos/north", "photos/south"], out="run")
    model = fedleaf.load("run/labs/north/model.onnx")
    print(model.predict("leaf.jpg").label)

Each name imports what it needs when it is first used, so that diagnosis never loads PyTorch or Flower.
"""

import importlib
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from fedleaf.diagnosis import evaluate, inspect, load
from fedleaf.settings import SimulationSettings
from fedleaf.training import load_module, load_results, round_figures, simulate
from fedleaf_common.errors import FedleafError

if TYPE_CHECKING:
    from fedleaf_client.imaging.custom_stages import register_stage
    from fedleaf_client.inspection.preview import write_preview
    from fedleaf_client.models.registry import BackboneParts, register_backbone
    from fedleaf_client.training.hooks import FedProx, LocalRound, TrainingHook
    from fedleaf_common.config.recipe import Recipe
    from fedleaf_common.results import Results

    __version__: str

__all__ = [
    "BackboneParts",
    "FedProx",
    "FedleafError",
    "LocalRound",
    "Recipe",
    "Results",
    "SimulationSettings",
    "TrainingHook",
    "__version__",
    "evaluate",
    "inspect",
    "load",
    "load_module",
    "load_results",
    "register_backbone",
    "register_stage",
    "round_figures",
    "simulate",
    "write_preview",
]

_MODULE_OF = {
    "BackboneParts": "fedleaf_client.models.registry",
    "FedProx": "fedleaf_client.training.hooks",
    "LocalRound": "fedleaf_client.training.hooks",
    "Recipe": "fedleaf_common.config.recipe",
    "Results": "fedleaf_common.results",
    "TrainingHook": "fedleaf_client.training.hooks",
    "register_backbone": "fedleaf_client.models.registry",
    "register_stage": "fedleaf_client.imaging.custom_stages",
    "write_preview": "fedleaf_client.inspection.preview",
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return version("fedleaf")
        if name in _MODULE_OF:
            return getattr(importlib.import_module(_MODULE_OF[name]), name)
        raise AttributeError(f"module 'fedleaf' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
