"""The only package that touches Flower's internal API. It is the reason for the exact pin on flwr."""

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore import telemetry
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

SERVER_NODE_ID = 1

# Flower reads its switch when it is imported, and a program may have imported it before fedleaf.
telemetry.FLWR_TELEMETRY_ENABLED = "0"


class OwnGrid(Grid):
    """A Grid that lets this process create requests, which Flower otherwise allows only inside its own runtime."""

    def __init__(self, run_id: int, task_id: int) -> None:
        TaskIdentity.task_id = task_id
        TaskIdentity.run_id = run_id
        TaskIdentity.node_id = SERVER_NODE_ID
        self._run = Run.create_empty(run_id)
        self.server_context = Context(run_id, SERVER_NODE_ID, {}, RecordDict(), {})

    def set_run(self, run: Run) -> None:
        """Replace the run that this grid serves."""
        self._run = run

    @property
    def run(self) -> Run:
        """The run that this grid serves."""
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        """A new request for one node."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)


def set_message_id(message: Message, message_id: str) -> None:
    """Set a message's id, which Flower's public API can only read."""
    message.metadata.__dict__["_message_id"] = message_id
