"""An async client that reconnects, resumes and resends by itself."""

from warmchat.client.chat import Chat, connect
from warmchat.client.errors import ChatError
from warmchat.client.reply import Reply
from warmchat.protocol.messages import Message

__all__ = ["Chat", "ChatError", "Message", "Reply", "connect"]
