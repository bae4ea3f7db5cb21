"""The errors that reach a user as a message, not as a traceback."""


class DgcliError(Exception):
    """Something failed for a reason that the message explains. Exit status 1."""


class UserError(DgcliError):
    """The input is wrong; the message names the file or value and the remedy. Exit status 2."""
