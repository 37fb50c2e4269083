"""What `mla-core bench` runs. A suite yields cells, a cell has contestants, and one runner checks and times them."""
