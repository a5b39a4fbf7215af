"""The networks: backbones cut into a frozen trunk and a trained tail, and the model that joins them to a head."""
