"""The two kinds of failure that reach a user as a message instead of a traceback."""


class InputError(Exception):
    """Something the user gave us is wrong: a flag, a config, a checkpoint. The command exits 2."""


class FaultError(Exception):
    """The machine let us down: a compiler, a driver, a disk. The command exits 1."""
