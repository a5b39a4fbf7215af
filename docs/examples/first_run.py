"""Federate some labs, watch the rounds, and use one lab's model in PyTorch.

python docs/examples/first_run.py runs/first photos/north photos/south
"""

import sys
from pathlib import Path

import torch

import fedleaf


def show(figures):
    print(f"Round {figures['round']}: loss {figures['loss']:.2f}")


def main(out, photos, **settings):
    for folder in photos:
        print(folder, fedleaf.inspect(folder).classes)

    results = fedleaf.simulate(photos, out=out, on_round=show, **settings)

    for row in fedleaf.round_figures(results):  # Or pandas.DataFrame(fedleaf.round_figures(results)).
        if "accuracy" in row:
            print(f"Validation accuracy after round {row['round']}: {row['accuracy']:.1%}")
    for name, lab in results.labs.items():
        if lab.test.federated:
            print(f"Test accuracy of {name}: {lab.test.federated.accuracy:.1%}")

    module = fedleaf.load_module(out, next(iter(results.labs)))
    photo = min(path for path in Path(photos[0]).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    with torch.no_grad():
        (probabilities,) = module(*module.read([photo]))
    print(f"{photo}: {module.classes[probabilities.argmax()]}, {probabilities.max():.1%}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
