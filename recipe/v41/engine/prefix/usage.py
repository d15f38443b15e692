"""What the cache holds, for people to read."""

from pydantic import BaseModel


class Conversation(BaseModel):
    tokens: int
    in_ram: bool  # whether its last page is
    on_disk: bool
    last_used: float  # seconds since 1970


class Usage(BaseModel):
    ram_bytes: int
    ram_limit_bytes: int
    disk_bytes: int
    disk_limit_bytes: int
    conversation_count: int
    conversations: list[Conversation]  # only the most recently used
