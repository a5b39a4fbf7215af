"""The networks: pretrained backbones, cut into a trunk and a tail."""
