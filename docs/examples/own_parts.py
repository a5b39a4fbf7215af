"""Federate with a strategy, a backbone and a preprocessing stage of your own.

python docs/examples/own_parts.py runs/own photos/north photos/south
"""

import sys

from flwr.serverapp.strategy import FedAvgM
from torch import nn

import fedleaf


class FadingMomentum(FedAvgM):
    """Flower's FedAvgM, with a momentum that shrinks by a tenth in each round."""

    needs_each_update = False  # It uses only the labs' mean, so it works under masks too.

    def aggregate_train(self, server_round, replies):
        self.server_momentum *= 0.9  # Attributes are stored with each round, so the run resumes exactly.
        return super().aggregate_train(server_round, replies)


def small_cnn():
    """Three stages, at random starting weights. Load your own weights here."""
    widths = [(3, 16), (16, 32), (32, 64)]
    stages = [nn.Sequential(nn.Conv2d(a, b, 3, stride=2), nn.GroupNorm(4, b), nn.ReLU()) for a, b in widths]
    return fedleaf.BackboneParts(stages)


def brighten(pixels):
    """A gamma of 0.8, on an RGB array of uint8."""
    return (255 * (pixels / 255) ** 0.8).astype("uint8")


def main(out, photos, **settings):
    fedleaf.register_backbone("small_cnn", small_cnn)
    fedleaf.register_stage("brighten", brighten)
    recipe = fedleaf.Recipe(
        members=[{"backbone": "small_cnn", "size": 64, "tail_stages": 2, "learning_rate": 0.003}],
        preprocess=[{"stage": "custom", "name": "brighten"}],
    )
    return fedleaf.simulate(photos, out=out, recipe=recipe, strategy=FadingMomentum(server_momentum=0.5), **settings)


if __name__ == "__main__":
    for row in fedleaf.round_figures(main(sys.argv[1], sys.argv[2:])):
        print(row)
