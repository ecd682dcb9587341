"""The stand-in provider's less usual routes, and how it reads a form."""

import email
import io
import json
import uuid
import wave

from tests.support.standins import provider_replies as replies

ENDINGS = {
    "/completions": "completions",
    "/images/edits": "edits",
    "/audio/transcriptions": "transcriptions",
    "/audio/translations": "translations",
    "/moderations": "moderations",
    ":batchEmbedContents": "gemini-embeddings",
    ":embedContent": "gemini-embeddings",
}


def fields_of(seen):
    """A request's fields, from JSON or from a form read by the boundary in its header."""
    kind = seen.headers.get("content-type", "")
    if not kind.startswith("multipart/"):
        return seen.json
    parts = email.message_from_bytes(f"content-type: {kind}\r\n\r\n".encode() + seen.body).get_payload()
    return {
        part.get_param("name", header="content-disposition"): (
            part.get_payload(decode=True) if part.get_filename() else part.get_payload()
        )
        for part in parts
    }


def completions(turn, request):
    choices = [{"index": 0, "text": turn.whole_text(), "finish_reason": "stop"}]
    return replies.chat(turn, request) | {"object": "text_completion", "choices": choices}


def completions_stream(turn, request):
    for name, chunk, tokens in replies.chat_stream(turn, request):
        for choice in chunk["choices"] if isinstance(chunk, dict) else ():
            choice["text"] = choice.pop("delta").get("content", "")
        yield name, chunk, tokens


def edits_stream(turn, request):
    for name, event, tokens in replies.images_stream(turn, request):
        name = name.replace("image_generation", "image_edit")
        yield name, event | {"type": name}, tokens


def transcriptions(turn, request):
    if request.get("response_format") == "text":
        return turn.whole_text()
    if turn.model == "whisper-1":
        with wave.open(io.BytesIO(request["file"])) as sound:
            usage = {"type": "duration", "seconds": sound.getnframes() / sound.getframerate()}
    else:
        usage = {"type": "tokens", "input_tokens": turn.input_tokens, "output_tokens": turn.output_tokens}
        usage["input_token_details"] = {"audio_tokens": turn.input_tokens, "text_tokens": 0}
    return {"text": turn.whole_text(), "usage": usage}


def transcriptions_stream(turn, request):
    for text, tokens in turn.pieces():
        yield None, {"type": "transcript.text.delta", "delta": text}, tokens
    yield None, {"type": "transcript.text.done"} | transcriptions(turn, request), 0
    yield None, "[DONE]", 0


def gemini_embeddings(turn, request):
    vector = {"values": [0.5, 0.25]}
    vectors = {"embeddings": [vector] * len(request["requests"])} if "requests" in request else {"embedding": vector}
    return vectors | ({"usageMetadata": {"promptTokenCount": turn.input_tokens}} if turn.usage else {})


def conversation(seen):
    name, _, within = seen.path.partition("/conversations")[2].removeprefix("/").partition("/")
    if within:
        return {"object": "list", "data": [], "has_more": False}
    metadata = json.loads(seen.body or b"{}").get("metadata")
    return {"id": name or f"conv_{uuid.uuid4().hex}", "object": "conversation", "metadata": metadata}


PLAIN = replies.PLAIN | {
    "completions": completions,
    "edits": replies.images,
    "transcriptions": transcriptions,
    "translations": lambda turn, request: {"text": turn.whole_text()},
    "moderations": lambda turn, request: {"id": "modr-1", "model": "omni-moderation-latest", "results": [{}]},
    "gemini-embeddings": gemini_embeddings,
}
STREAMS = replies.STREAMS | {
    "completions": completions_stream,
    "edits": edits_stream,
    "transcriptions": transcriptions_stream,
}
