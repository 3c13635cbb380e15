"""What kubectl prints, manifests and Helm's output, read as pods, DaemonSets and nodes."""
