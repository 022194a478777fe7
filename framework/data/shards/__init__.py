"""`data.source: shards`."""
