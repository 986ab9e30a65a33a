"""A WebSocket server on loopback whose every frame is written by the test, for turns in which tools are run."""

import asyncio
import json

from websockets.asyncio.server import serve

from tests.support.servers import PATIENCE

READY = {"model": "m", "limits": {"frame_bytes": 1 << 20}, "images": False, "soft_prompts": [], "models": []}
READY |= {"type": "ready", "model_patterns": [], "assistants": ["support", "sales"]}
FIGURES = {"usage": {"cached_tokens": 0, "prompt_tokens": 1}, "timing": {"first_token_ms": None}}
ARGUMENTS = '{"order": 7}'


class ToolServer:
    """Its turn has the messages `question`, `step`, `result` and `answer`, each under the one before."""

    def __init__(self):
        self.next_ready = {"resumed": False, "messages": [], "head": "root"}
        self.turn, self._seq, self._received = "t", 0, asyncio.Queue()

    async def __aenter__(self):
        self._server = await serve(self._attend, "127.0.0.1", 0, subprotocols=["warmchat.v1.json"], ping_interval=None)
        self.url = f"ws://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await self._server.wait_closed()

    async def _attend(self, socket):
        await socket.recv()
        self._socket = socket
        await socket.send(json.dumps(READY | {"cursor": str(self._seq)} | self.next_ready))
        async for data in socket:
            if (frame := json.loads(data))["type"] != "prepare":
                self._received.put_nowait(frame)

    async def receive(self):
        return await asyncio.wait_for(self._received.get(), PATIENCE)

    async def drop(self, **next_ready):
        self.next_ready = next_ready
        await self._socket.close()

    async def emit(self, kind, **fields):
        self._seq += 1
        logged = {"type": kind, "turn": self.turn, "seq": self._seq, "cursor": str(self._seq)}
        await self._socket.send(json.dumps(logged | fields))

    def tool(self, status, name="refund", arguments=ARGUMENTS):
        return {"turn": self.turn, "call": "c", "name": name, "status": status, "arguments": arguments}

    def messages(self, text, **answer):
        calls = [{"id": "c", "type": "function", "function": {"name": "refund", "arguments": ARGUMENTS}}]
        step = {"role": "assistant", "content": "", "reasoning": "Hm.", "tool_calls": calls, "reason": "tool_calls"}
        chain = [
            {"id": "question", "parent": "root", "role": "user", "content": "Refund it"},
            {"id": "step", "parent": "question", **step},
            {"id": "result", "parent": "step", "role": "tool", "content": "", "hidden": True, "tool_call_id": "c"},
            {"id": "answer", "parent": "result", "role": "assistant", "content": text, "reason": None, **answer},
        ]
        return [message | {"turn": self.turn} for message in chain]

    async def start_turn(self, text):
        """Accept a `send`, which is returned, and write the text that comes before the call."""
        send = await self.receive()
        self.turn = send["turn"]
        question, *_, answer = self.messages("")
        question["options"] = send["options"]
        await self.emit("turn.started", messages=[question, answer | {"id": "step", "parent": "question"}])
        await self.emit("delta", text=text, reasoning="Hm.")
        return send

    async def end_turn(self, before, after):
        await self.emit("turn.step", messages=self.messages(before)[1:])
        await self.emit("delta", text=after, reasoning="So.")
        done = self.messages(before + after, reason="stop", reasoning="So.", **FIGURES)[-1]
        await self.emit("turn.done", message=done)
