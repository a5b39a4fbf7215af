"""SCAFFOLD (Karimireddy et al., 2020, arXiv:1910.06378) as a training hook.

python docs/examples/scaffold.py runs/scaffold photos/north photos/south

Labs with unlike photos drift apart in a round. Each lab i keeps a control variate c_i, which estimates its own
gradient, and c is the mean of them all. A step follows g - c_i + c in place of the gradient g.

The paper's labs use SGD, so its "option II" reads the new c_i off the change in the weights, divided by the steps and
the learning rate. fedleaf's labs use Adam, which rescales each step, so that quotient is no gradient. Here c_i is
the mean of the round's uncorrected gradients, which is what option II comes to under SGD. Adam is then given the
corrected gradient. The paper's proof of convergence does not cover that.
"""

import sys

import torch

import fedleaf


class Scaffold(fedleaf.TrainingHook):
    stateful = True

    def before_round(self, local):
        # local.state holds this lab's c_i, and local.averaged holds c. The new c_i builds up in local.to_average.
        for name, weight in local.parameters.items():
            local.to_average[name] = torch.zeros_like(weight)

    def before_step(self, local):
        for name, weight in local.parameters.items():
            local.to_average[name] += weight.grad / local.steps
            if name in local.state:  # In its first round a lab has no variate, and makes no correction.
                weight.grad += local.averaged[name] - local.state[name]

    def after_round(self, local):
        local.state.update(local.to_average)


def main(out, photos, **settings):
    # max_server_step=1 makes the server's step the plain mean of the labs' changes.
    return fedleaf.simulate(photos, out=out, hook=Scaffold(), max_server_step=1, **settings)


if __name__ == "__main__":
    for row in fedleaf.round_figures(main(sys.argv[1], sys.argv[2:])):
        print(row)
