"""The nodes of a Ray cluster, each a local node inside an actor."""
