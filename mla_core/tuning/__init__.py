"""Pure functions from a shape and a device to a frozen kernel config."""
