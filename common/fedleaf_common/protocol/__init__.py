"""All that travels between the server and a lab."""
