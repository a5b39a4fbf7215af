"""Training tails on cached trunk output. The only part of a lab that needs PyTorch."""
