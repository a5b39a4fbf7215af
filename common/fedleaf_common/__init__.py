"""What labs and the server share: messages, settings, arithmetic and file formats.

Every other fedleaf package imports this one first, so that the libraries below find their outside contacts
switched off when they load.
"""

import os

CHUNK_BYTES = 2**20
"""Arrays travel in pieces of this size, so that a broken connection loses little."""

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE=str(CHUNK_BYTES),
    NO_ALBUMENTATIONS_UPDATE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
)
