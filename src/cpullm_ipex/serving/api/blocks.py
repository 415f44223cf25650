"""A response as a sequence of content blocks, as in the Responses and Messages APIs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ..processing.output_parser import Call
from ..processing.output_processor import GenerationJob, OutputDelta
from ..processing.schema import Json
from ..service import DeltaStream
from .common import EventStream, UsageCounter

BlockType = Literal["reasoning", "text", "call"]


@dataclass
class ContentBlock:
    index: int
    type: BlockType
    call: Call | None
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockResponseBuilder:
    """Subclasses build the stream events. A non-streaming response is the stream's final state."""

    def __init__(self, job: GenerationJob) -> None:
        self.usage = UsageCounter(job)
        self.blocks: list[ContentBlock] = []
        self.last_delta = OutputDelta(0)

    async def respond(self, delta_stream: DeltaStream, stream: bool) -> Json | EventStream:
        if stream:
            return self._stream_events(delta_stream)
        async for _ in self._stream_events(delta_stream):
            pass
        return self.build_response()

    async def _stream_events(self, delta_stream: DeltaStream) -> EventStream:
        try:
            yield list(self.build_start_events())
            async for deltas in delta_stream:
                self.usage.add_deltas(deltas)
                yield [event for delta in deltas for event in self._add_delta(delta)]
            yield [*self._close_last_block(), *self.build_end_events()]
        finally:
            await delta_stream.aclose()

    def _add_delta(self, delta: OutputDelta) -> Iterator[Json]:
        self.last_delta = delta
        parts: list[tuple[BlockType, str, Call | None]] = [
            ("reasoning", delta.reasoning, None),
            ("text", delta.text, None),
        ]
        parts += [("call", call.arguments, call) for call in delta.tool_calls]
        for block_type, text, call in parts:
            if not text:
                continue
            if call or not self.blocks or self.blocks[-1].type != block_type:
                yield from self._close_last_block()
                self.blocks.append(ContentBlock(len(self.blocks), block_type, call))
                yield from self.open_block(self.blocks[-1])
            self.blocks[-1].parts.append(text)
            yield self.build_delta_event(self.blocks[-1], text)

    def _close_last_block(self) -> Iterator[Json]:
        if self.blocks:
            yield from self.close_block(self.blocks[-1])

    def build_start_events(self) -> Iterator[Json]:
        raise NotImplementedError

    def open_block(self, block: ContentBlock) -> Iterator[Json]:
        raise NotImplementedError

    def build_delta_event(self, block: ContentBlock, text: str) -> Json:
        raise NotImplementedError

    def close_block(self, block: ContentBlock) -> Iterator[Json]:
        raise NotImplementedError

    def build_end_events(self) -> Iterator[Json]:
        raise NotImplementedError

    def build_response(self) -> Json:
        raise NotImplementedError
