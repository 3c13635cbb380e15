"""The cheapest mix of nodes for a set of pods, under Kubernetes' scheduling constraints."""
