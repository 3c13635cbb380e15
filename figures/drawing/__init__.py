"""Pictures and tables of the two papers, from the summary CSV of `eval/reproduce.py` alone."""
