"""The ClientApp of a simulation: that of a deployment, behind a mod that plays the dropouts."""

from collections.abc import Callable

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedleaf_client.app import client_app
from fedleaf_client.lab import Lab
from fedleaf_common.protocol import messages, wire
from fedleaf_simulations.runtime.in_process import PARTITION
from fedleaf_simulations.setup import Simulation


def app_for(prepared: Callable[[], Simulation], lab_at: Callable[[int], Lab], *, raise_bugs: bool) -> ClientApp:
    """The app that answers for whichever lab a node stands for. `lab_at` gives the lab of a trainer's index."""

    def drop_out(message: Message, context: Context, answer: ClientAppCallable) -> Message:
        if message.metadata.message_type == messages.Train.message_type and prepared().manifest.plan.dropouts:
            simulation = prepared()
            round_number = wire.fields_of(message.content)["number"]
            name = simulation.trainers[_index(context)].dataset.name
            if name in simulation.dropped(round_number):
                return Message(Error(messages.Failure.SILENT.value), reply_to=message)
        return answer(message, context)

    return client_app(lambda context: lab_at(_index(context)), raise_bugs=raise_bugs, mods=[drop_out])


def _index(context: Context) -> int:
    return int(context.node_config[PARTITION])
