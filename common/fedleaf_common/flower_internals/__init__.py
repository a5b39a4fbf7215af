"""The only module that touches Flower's internal API. It is the reason for the exact pin on flwr."""

from flwr.app import Message
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["Run", "act_as_server", "set_message_id"]

_SERVER_NODE_ID = 1


def act_as_server(run_id: int) -> Run:
    """Let this process create requests, which Flower otherwise allows only inside its own runtime."""
    TaskIdentity.task_id = run_id
    TaskIdentity.run_id = run_id
    TaskIdentity.node_id = _SERVER_NODE_ID
    return Run.create_empty(run_id)


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id
