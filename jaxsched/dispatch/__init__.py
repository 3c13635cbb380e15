"""The online model: jobs arrive one by one and a policy picks a machine for each."""
