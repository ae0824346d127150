"""The two ways in which a command fails."""


class UserError(Exception):
    """A mistake in what the user gave. The message names the file, the place, the cause and the remedy."""


class RunError(Exception):
    """A run or a check that failed although its input was valid."""
