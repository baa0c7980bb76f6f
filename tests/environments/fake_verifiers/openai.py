"""As much of `openai` as the worker uses."""


class BadRequestError(Exception):
    def __init__(self, code):
        self.code = code


class AsyncOpenAI:
    def __init__(self, base_url=None, **_):
        self.base_url = base_url

    def copy(self, base_url):
        return AsyncOpenAI(base_url)
