"""The experiments of the AIRL and HCCMS papers, which `eval/reproduce.py` runs."""
