"""Reading of the images in a multipart request, within limits on size, count and time."""

import asyncio

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

from svcil_jax.data.decode import read_pixel_count
from svcil_jax.data.inputs import EncodedImage
from svcil_jax.errors import escape_text

MAX_FILE_COUNT = 64
MAX_IMAGE_PIXEL_COUNT = 64_000_000  # A transparent GIF decodes to 13 bytes for each pixel.
MAX_REQUEST_PIXEL_COUNT = 200_000_000
_MAX_FIELD_COUNT = 16
_UPLOAD_TIMEOUT_SECONDS = 120


async def read_uploads(request: Request, max_upload_bytes: int) -> list[EncodedImage]:
    """Read the files of the multipart field `file`, without decoding them.

    Args:
        request: A request whose body has not been read.
        max_upload_bytes: The maximum size of the body.

    Returns:
        At least one image. Each is named by the client's file name.

    Raises:
        HTTPException: With a 4xx status, if the body is invalid or exceeds a limit.
    """
    try:
        async with (
            asyncio.timeout(_UPLOAD_TIMEOUT_SECONDS),
            _limit_body(request, max_upload_bytes).form(
                max_files=MAX_FILE_COUNT, max_fields=_MAX_FIELD_COUNT
            ) as form,
        ):
            values = form.getlist("file")
            images = [
                EncodedImage(await value.read(), value.filename or "")
                for value in values
                if isinstance(value, UploadFile)
            ]
    except TimeoutError, ClientDisconnect:
        message = f"The body must arrive whole within {_UPLOAD_TIMEOUT_SECONDS} seconds."
        raise HTTPException(408, message) from None
    if not images or len(images) < len(values):
        raise HTTPException(
            422,
            "The body must be multipart/form-data, with a named file in each field 'file'. "
            "For example: curl -F file=@photo.jpg URL.",
        )
    await asyncio.to_thread(_check_pixel_count, images)
    return images


def _limit_body(request: Request, max_bytes: int) -> Request:
    """Return `request` with a body that raises an error past `max_bytes`, or if truncated."""
    byte_count, tail = 0, b""
    is_multipart = request.headers.get("content-type", "").lower().startswith("multipart/")

    # FastAPI's `max_body_size` answers in plain text, and does not state the limit.
    def check_size(size: int) -> None:
        if size > max_bytes:
            raise HTTPException(
                413,
                f"The body exceeds --max-upload-bytes, which is {max_bytes:,}. "
                "Send fewer or smaller images.",
            )

    async def receive() -> Message:
        nonlocal byte_count, tail
        message = await request.receive()
        check_size(byte_count := byte_count + len(body := message.get("body", b"")))
        tail = (tail + body).rstrip()[-2:]
        # The parser would silently drop the last file.
        if is_multipart and not message.get("more_body") and tail != b"--":
            raise HTTPException(400, "The multipart body lacks its closing boundary.")
        return message

    check_size(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive)


def _check_pixel_count(images: list[EncodedImage]) -> None:
    """Reject decompression bombs by their headers, before they can delay a batch."""
    total_count = 0
    for image in images:
        total_count += (pixel_count := read_pixel_count(image.content))
        if pixel_count > MAX_IMAGE_PIXEL_COUNT or total_count > MAX_REQUEST_PIXEL_COUNT:
            raise HTTPException(
                413,
                f"{escape_text(image.name)} has {pixel_count:,} pixels. An image may have "
                f"{MAX_IMAGE_PIXEL_COUNT:,}, and a request {MAX_REQUEST_PIXEL_COUNT:,} in all. "
                "Send fewer or smaller images.",
            )
