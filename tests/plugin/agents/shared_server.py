"""Facts about the `agent_server` fixture."""

KEY = "a-key-made-up-for-the-agents"
CONTEXT = 131_072
OTHER_NAME = "deepseek-ai/flash"
