"""Runs vLLM's API server in this process, on the socket that the launcher bound."""

import socket
import ssl
from argparse import Namespace
from pkgutil import resolve_name
from typing import NoReturn

import uvloop
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_api_server_args, validate_parsed_serve_args
from vllm.entrypoints.launchers.api_server.entry import run_server_worker
from vllm.logger import configure_logging_from_args
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.system_utils import decorate_logs

from v41.errors import InputError
from v41.plugin.api.guard import Guard
from v41.plugin.common.access_log import AccessLog
from v41.plugin.common.connections import UVICORN_OPTIONS, TimedLoop, raise_descriptor_limit
from v41.plugin.common.handover import Handover
from v41.plugin.common.run_folder import RunFolder


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)  # in place of pages of usage


def run_api_server(handover: Handover) -> None:
    try:
        args = parse_arguments(handover)
    except InputError as failure:
        RunFolder(handover.run_folder).report_failure(failure)
        return
    configure_logging_from_args(args)
    decorate_logs("APIServer")
    raise_descriptor_limit()
    listener = socket.socket(fileno=handover.listener_fd)
    server = run_server_worker(f"{args.host}:{args.port}", listener, args, **UVICORN_OPTIONS)
    uvloop.run(server, loop_factory=TimedLoop)


def parse_arguments(handover: Handover) -> Namespace:
    parser = make_arg_parser(_Parser())  # type: ignore[no-untyped-call]
    try:
        args: Namespace = parser.parse_args(handover.vllm_arguments)
        if args.model_tag is not None:
            raise ValueError(f"{args.model_tag!r} belongs to no flag")
        validate_parsed_serve_args(args)
        validate_api_server_args(args)
        _try_files_and_names(args)
    except (TypeError, ValueError) as error:
        raise InputError(f"vLLM refuses the flags after `--`: {error}") from None

    chat_defaults = args.default_chat_template_kwargs or {}
    # vLLM thinks if either key is true or neither is given, so saying nothing lets a request turn it off by either.
    if not handover.thinking and "thinking" not in chat_defaults:
        args.default_chat_template_kwargs = {"enable_thinking": False, **chat_defaults}
    args.v41_access, args.v41_access_log = handover.access, _take_over_access_log(args)
    args.middleware = [*args.middleware, f"{Guard.__module__}.{Guard.__name__}"]  # the last is outermost
    return args


def _take_over_access_log(args: Namespace) -> AccessLog:
    """Gives the flags for uvicorn's access log to ours, and turns uvicorn's off."""
    logs_all = not args.disable_uvicorn_access_log and args.uvicorn_log_level in ("info", "debug", "trace")
    quiet_paths = frozenset(map(str.strip, (args.disable_access_log_for_endpoints or "").split(",")))
    args.disable_uvicorn_access_log, args.disable_access_log_for_endpoints = True, None
    return AccessLog(logs_all, quiet_paths)


def _try_files_and_names(args: Namespace) -> None:
    """vLLM would find these wrong only after the model has loaded."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if args.ssl_certfile:
            flag = f"--ssl-certfile {args.ssl_certfile} with --ssl-keyfile {args.ssl_keyfile}"
            context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile)
        if args.ssl_ca_certs:
            flag = f"--ssl-ca-certs {args.ssl_ca_certs}"
            context.load_verify_locations(args.ssl_ca_certs)
        for name in args.middleware:
            flag = f"--middleware {name}"
            resolve_name(name)
    except (OSError, ImportError, AttributeError) as error:
        raise ValueError(f"{flag} cannot be loaded: {error}") from None
