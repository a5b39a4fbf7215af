"""Training tails on cached trunk output."""
