"""What prevents a measurement. Each message is meant for a person."""


class PerfError(Exception):
    pass


class InputError(PerfError):
    """What was asked for does not fit the model, or cannot be read."""


class ServerLost(PerfError):
    """The server cannot be reached, has died, or has stopped answering."""


class Refused(PerfError):
    """The server answered a question about itself or a model with an error."""
