"""The errors that a user can act on."""


class GramsldError(Exception):
    """Invalid input or configuration. The message is one sentence that names the cause."""


class DivergenceError(GramsldError):
    """A training loss was not finite. A retry would fail in the same way."""


class InvalidVideoError(Exception):
    """The message is a lower-case clause that gives the cause."""
