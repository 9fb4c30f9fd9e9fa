"""WebSockets pass through the proxy message by message."""

import asyncio
from contextlib import suppress

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse
_NOT_SENDABLE = (None, 0, 1005, 1006)


async def relay_websocket(
    request: web.Request, client: aiohttp.ClientSession, url: URL, headers: CIMultiDict[str]
) -> web.StreamResponse:
    offered = [name.strip() for name in headers.get("Sec-WebSocket-Protocol", "").split(",") if name.strip()]
    plain = [(name, value) for name, value in headers.items() if not name.lower().startswith("sec-websocket-")]

    try:
        upstream = await client.ws_connect(url, headers=plain, protocols=offered, max_msg_size=0)
    except aiohttp.WSServerHandshakeError as refusal:
        return web.Response(status=refusal.status if refusal.status >= 300 else 502)
    async with upstream:
        caller = web.WebSocketResponse(protocols=[upstream.protocol or ""], max_msg_size=0)
        await caller.prepare(request)
        await asyncio.gather(_pump(caller, upstream), _pump(upstream, caller))
    return caller


async def _pump(source: _Socket, sink: _Socket) -> None:
    with suppress(OSError, aiohttp.ClientError):
        async for message in source:
            if message.type is aiohttp.WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type is aiohttp.WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    await sink.close(code=1000 if source.close_code in _NOT_SENDABLE else source.close_code or 1000)
