"""Gluon for SM90: TMA, wgmma and warp specialisation."""
