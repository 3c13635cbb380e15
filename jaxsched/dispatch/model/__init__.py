"""What a user describes: fleets, their groups, clients, outages and autoscalers, and SLOs."""
