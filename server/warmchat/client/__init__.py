"""An async client that reconnects, resumes and resends by itself."""

from warmchat.client.chat import Chat
from warmchat.client.connection import connect
from warmchat.client.content import file_part, image_part, soft_table, tool_result
from warmchat.client.errors import ChatError
from warmchat.client.logits import Logits
from warmchat.client.reply import Reply
from warmchat.client.sessions import Sessions
from warmchat.client.tool_steps import ToolStep
from warmchat.protocol.messages import Message

__all__ = [
    "Chat",
    "ChatError",
    "Logits",
    "Message",
    "Reply",
    "Sessions",
    "ToolStep",
    "connect",
    "file_part",
    "image_part",
    "soft_table",
    "tool_result",
]
