"""What the package raises and warns with when the input, not the code, is at fault."""


class InputError(ValueError):
    """A user's mistake. The message is one line that names the file, row or setting, and the mend."""


class InputWarning(UserWarning):
    """Input that runs, but perhaps not as its author meant."""
