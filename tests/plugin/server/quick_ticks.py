"""A vLLM plugin that makes a test's server time its clients out sooner."""

TICK_SECONDS = 0.2


def plant():
    from v41.plugin.common import connections

    connections.TICK_SECONDS = TICK_SECONDS
