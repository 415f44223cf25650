"""The real HTTP app on loopback, over a fake engine that generates a scripted output."""

import asyncio
import contextlib
import itertools
import threading

import transformers
from aiohttp import web
from servers import Clients
from support import SMALL_MODEL_NAME

from cpullm_ipex.options import ChatOptions, EngineOptions, HttpOptions, ServiceOptions
from cpullm_ipex.serving.processing.input_processor import InputProcessor
from cpullm_ipex.serving.protocol import EngineReady, GenerateRequest, TokenOutput
from cpullm_ipex.serving.service import Service
from cpullm_ipex.serving.web.app import Api

SPECIAL_TOKENS = [
    "<|tool_call|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|python_tag|>",
    "<think>",
    "</think>",
]
TEMPLATE = (  # SIGNATURE is replaced by the substring that selects a tool call format
    "{# SIGNATURE </think> #}{{ tools | tojson if tools }}{% for m in messages %}"
    "[{{ m.role }}]{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}{{ '<think>\n' if enable_thinking }}"
)


def build_tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL_NAME)
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    return tokenizer


class FakeSupervisor:
    def __init__(self, tokenizer):
        self.options, self.request_ids = EngineOptions("m"), itertools.count()
        self.unhealthy_reason, self.description = None, "attention: <b>brgemm</b>"
        self.tokenizer, self.scripted_output, self.token_delay = tokenizer, "", 0
        self.submitted_requests: list[GenerateRequest] = []
        self.active_generators = {}

    @property
    def num_pending_requests(self):
        return len(self.active_generators)

    @property
    def last_prompt_text(self):
        return self.tokenizer.decode(self.submitted_requests[-1].prompt_token_ids)

    def submit_request(self, request: GenerateRequest, inbox):
        self.submitted_requests.append(request)
        self.active_generators[request.id] = asyncio.create_task(self._generate(request, inbox))

    def abort_request(self, request_id):
        if generator := self.active_generators.pop(request_id, None):
            generator.cancel()

    async def _generate(self, request: GenerateRequest, inbox):
        token_ids = (
            self.tokenizer.encode(self.scripted_output)
            if isinstance(self.scripted_output, str)
            else self.scripted_output
        )
        for count, token_id in enumerate(
            itertools.chain(token_ids, [self.tokenizer.eos_token_id]), 1
        ):
            finish_reason = "length" if count == request.params.max_tokens else None
            finish_reason = "stop" if token_id in request.params.stop_token_ids else finish_reason
            inbox.put_nowait(TokenOutput(request.id, token_id, None, finish_reason, 0, 0.0, 0.0))
            await asyncio.sleep(self.token_delay)


@contextlib.contextmanager
def start_fake_service(template_signature="<tool_call>", max_queued=100, **http_options):
    tokenizer, loop = build_tokenizer(), asyncio.new_event_loop()
    engine_info = EngineReady("generate", len(tokenizer), 4096, "", (tokenizer.eos_token_id,))
    input_processor = InputProcessor(
        tokenizer, engine_info, ChatOptions(TEMPLATE.replace("SIGNATURE", template_signature))
    )
    api, engine = Api(HttpOptions(**http_options)), FakeSupervisor(tokenizer)
    api.service = Service(ServiceOptions(("m",), max_queued), input_processor, engine)
    runner = web.AppRunner(api.app, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        clients = Clients(runner.addresses[0][1])
        clients.engine, clients.api = engine, api
        yield clients
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
