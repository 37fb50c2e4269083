"""Engine environments and accuracy jobs. Not part of the distribution."""
