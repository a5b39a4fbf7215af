"""From the labs' updates to one: plain and masked sums, and FedAvg."""
