"""The log of the server's processes: ours is shown, and what vLLM says that does not hold for v41 is not.

Filters do this, not levels, because vLLM resets the levels of its loggers in each process.
"""

import logging
import re

_MISLEADING = {
    "torch.utils.cpp_extension": ("No CUDA runtime is found",),  # only the workers open CUDA
    # We capture our own graphs, and drafts never share a step with a chunk.
    "vllm.config.vllm": ("Enforce eager set", "Inductor compilation was disabled", "max_num_scheduled_tokens is set"),
    "vllm.config.scheduler": ("Using custom scheduler class",),
    "vllm.entrypoints.launchers.launcher": ("is used by process",),  # at shutdown, about a forked worker
    "vllm.utils.import_utils": ("torchcodec",),  # a traceback about an optional video decoder
    "vllm.v1.engine.async_llm": ("Passing EngineCoreRequest",),  # so that it is made and checked in a thread
    "vllm.v1.engine.core": ("Disabling chunked prefill",),  # our scheduler switches it on again
}
"""By logger, the phrases that mark a warning to drop."""

_CHATTY = (
    *("vllm.config.compilation", "vllm.config.kernel", "vllm.config.model", "vllm.config.scheduler", "vllm.plugins"),
    *("vllm.entrypoints.launchers.api_server.entry", "vllm.entrypoints.launchers.launcher"),
    *("vllm.entrypoints.scale_out.factories", "vllm.parser.parser_manager", "vllm.v1.attention.backends.utils"),
    *("vllm.v1.engine.core", "vllm.v1.engine.core_client", "vllm.v1.executor.multiproc_executor", "vllm.v1.utils"),
)
"""Their INFO lines narrate machinery that v41 does not use. VLLM_LOGGING_LEVEL=DEBUG brings them back."""


_ROUTE_LOGGERS = (
    *("vllm.entrypoints.openai.completion.serving", "vllm.entrypoints.serve.utils.request_logger"),
    *("vllm.entrypoints.generate.base.serving", "vllm.v1.engine.async_llm"),
)
"""They quote requests, and print a traceback for errors that the client has been told of."""

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def configure_logs() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [v41] %(message)s", "%m-%d %H:%M:%S"))
    ours = logging.getLogger("v41")
    ours.addHandler(handler)
    ours.setLevel(logging.INFO)
    ours.propagate = False
    for name in _MISLEADING:
        logging.getLogger(name).addFilter(_is_not_misleading)
    for name in _CHATTY:
        logging.getLogger(name).addFilter(_is_not_chatter)
    for name in _ROUTE_LOGGERS:
        logging.getLogger(name).addFilter(_keep_to_one_line)


def _keep_to_one_line(record: logging.LogRecord) -> bool:
    """So that no request can forge a line of the log, or send codes to a terminal."""
    message = record.getMessage()
    error = record.exc_info[1] if record.exc_info else None
    # By name, as vLLM cannot be imported yet.
    if {"VLLMError", "_StreamError", "ValueError"}.intersection(kind.__name__ for kind in type(error).__mro__):
        record.exc_info = None
        message = message if str(error) in message else f"{message} {error}"
    record.msg, record.args = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], message), None
    return True


def _is_not_misleading(record: logging.LogRecord) -> bool:
    return not any(phrase in record.getMessage() for phrase in _MISLEADING[record.name])


def _is_not_chatter(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or logging.getLogger(record.name).isEnabledFor(logging.DEBUG)
