"""The server between real machines: its folder, certificates, roster, gateway and SuperLink."""
