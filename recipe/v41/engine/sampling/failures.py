"""Why a request can get no next token. Each ends that request and leaves the server running."""


class SamplingError(Exception):
    """No token may be drawn from this row of logits."""


class BrokenLogitsError(SamplingError):
    """The model's fault: it produced NaN or an infinity."""


class NoTokenAllowedError(SamplingError):
    """The request's fault: its constraints contradict each other."""
