"""As much of `openai` as the worker uses."""

import asyncio
import json
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request, urlopen


class BadRequestError(Exception):
    def __init__(self, text):
        self.code, self.response = json.loads(text)["error"]["code"], SimpleNamespace(text=text)


class AsyncOpenAI:
    def __init__(self, base_url=None, **_):
        self._url = f"{base_url}/chat/completions"
        self.chat = SimpleNamespace(completions=SimpleNamespace(create=self._create))

    def copy(self, base_url):
        return AsyncOpenAI(base_url)

    async def _create(self, **body):
        request = Request(
            self._url, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        try:
            return await asyncio.to_thread(lambda: json.load(urlopen(request)))
        except HTTPError as error:
            raise BadRequestError(error.read().decode()) from None
