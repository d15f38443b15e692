"""The routes that count, encode and decode, and run no model."""

from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest, TokenizeCompletionRequest

from v41.plugin.api.chat.prompt import render_prompt
from v41.plugin.api.dialects.chat_completions import ChatCompletions
from v41.plugin.api.dialects.dialect import ChatDialect, Dialect, to_json
from v41.plugin.api.engine import Engine
from v41.plugin.api.errors import ApiError
from v41.plugin.api.handler import RequestHandler
from v41.plugin.api.protocol import Json

_LEAST_LIMIT = 131_072


class Tokenize(ChatCompletions):
    fields = ChatCompletions.fields | {*TokenizeChatRequest.model_fields, *TokenizeCompletionRequest.model_fields}


class Detokenize(Dialect):
    fields = frozenset({"model", "tokens"})


async def count_tokens(engine: Engine, handler: RequestHandler) -> None:
    count = await handler.prepare(lambda body: len(_conversation_tokens(engine, handler.dialect, body)))
    await handler.send_whole(to_json({"input_tokens": count, "context_management": {"original_input_tokens": count}}))


async def tokenize(engine: Engine, handler: RequestHandler) -> None:
    def work(body: Json) -> bytes:
        if "messages" in body:
            tokens = _conversation_tokens(engine, handler.dialect, body)
        elif isinstance(text := body.get("prompt"), str):
            engine.encoder.refuse_far_too_long([text], _limit(engine))
            adds_special_tokens = body.get("add_special_tokens") is not False
            tokens = engine.tokenizer.encode_batch_fast([text], add_special_tokens=adds_special_tokens)[0].ids
        else:
            raise ApiError("Send messages, or text as the prompt.", "prompt")
        names = list(map(engine.tokenizer.id_to_token, tokens)) if body.get("return_token_strs") else None
        return to_json({"count": len(tokens), "max_model_len": engine.context, "tokens": tokens, "token_strs": names})

    await handler.send_whole(await handler.prepare(work))


async def detokenize(engine: Engine, handler: RequestHandler) -> None:
    def work(body: Json) -> bytes:
        tokens = body.get("tokens")
        if not isinstance(tokens, list) or len(tokens) > _limit(engine):
            raise ApiError(f"tokens must be a list of at most {_limit(engine)} token ids.", "tokens")
        engine.client.renderer.validate_token_ids(tokens, parameter="tokens")
        return to_json({"prompt": engine.tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]})

    await handler.send_whole(await handler.prepare(work))


def _conversation_tokens(engine: Engine, dialect: Dialect, body: Json) -> list[int]:
    assert isinstance(dialect, ChatDialect)
    pieces = render_prompt(engine.read(dialect, body, _limit(engine)), engine.spellings)
    return engine.encode(pieces, dialect.images, body.get("cache_salt"), _limit(engine))[1]


def _limit(engine: Engine) -> int:
    return max(2 * engine.context, _LEAST_LIMIT)
