"""Facts about the `server` fixture."""

KEY = "a-key-made-up-for-the-tests"
CHUNK = 13
MAX_MODEL_LEN = 12_000
PROMPT = [0, *range(40, 60)]
CHAT = [{"role": "user", "content": "Hello"}]
