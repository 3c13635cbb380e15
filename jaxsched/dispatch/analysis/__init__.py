"""What is computed about a run or a setting: tallies, load, bounds and fits."""
