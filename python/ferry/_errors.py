"""What Ferry raises."""


class Error(RuntimeError):
    """`culprit` is the rank at fault, if one is."""

    def __init__(self, message: str, culprit: int | None = None) -> None:
        super().__init__(message)
        self.culprit = culprit


class InvalidArgument(Error):
    """This rank's arguments are wrong. Its peers refuse the same call, and the group goes on working."""


class Refused(Error):
    """The ranks compared their calls and all turned this one down. The group goes on working."""


class Timeout(Error):
    """A rank missed a deadline. Every later call raises this again until `Group.reset`."""


class SystemFailure(Error):
    """The operating system or the GPU driver could not do what was asked."""
