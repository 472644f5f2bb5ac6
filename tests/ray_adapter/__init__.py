"""A package, so that its tests can share one cluster and leave none running for the others."""
