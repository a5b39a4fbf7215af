"""A lab's members together, and the choice between the federated model and the lab's own."""
