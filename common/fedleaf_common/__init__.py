"""What labs and the server share: messages, settings, arithmetic and file formats.

Every other fedleaf package imports this one first, so that the libraries below find their outside contacts
switched off when they load.
"""

import os

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
)
