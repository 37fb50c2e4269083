"""What every op rests on: argument checks, devices, kernel launches and `torch.compile`."""
