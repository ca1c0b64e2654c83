"""The HTTP routes of `svcil serve`."""

import asyncio
import json
import logging
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse

from svcil_jax.classifier.model import Classifier
from svcil_jax.errors import InputError
from svcil_jax.model.encoders import format_unreadable
from svcil_jax.model.record import PathLike, read_model_info
from svcil_jax.pretrained.files import NO_BACKBONE
from svcil_jax.runtime.batched_function import SMALL_BATCH_SIZES
from svcil_jax.serving import uploads
from svcil_jax.serving.batcher import Batcher
from svcil_jax.serving.prediction import PredictionRequest, predict_batch, warm_up

_LOGGER = logging.getLogger("uvicorn.error")
_UNAVAILABLE_MESSAGE = "The model has no class, or cannot be read."


class _AsciiJsonResponse(JSONResponse):
    """JSON as `svcil predict` prints it. A file name may not be encodable as UTF-8."""

    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()


def create_app(model_path: PathLike, max_upload_bytes: int) -> FastAPI:
    """Open a classifier, compile its programs, and return an application that serves it.

    Args:
        model_path: The model's directory, which is only read.
        max_upload_bytes: The maximum size of a request's body.

    Returns:
        An application with the routes /predict, /info and /healthz.

    Raises:
        InputError: If the directory holds no classifier of images, or a corrupt one.
    """
    model = Classifier.open(model_path)
    if model.config.backbone.name == NO_BACKBONE:
        raise InputError("The server takes images, but this model's backbone.name is none.")
    if model.classes:
        warm_up(model)
    batcher = Batcher(partial(predict_batch, model), max(SMALL_BATCH_SIZES))
    # Without a schema there are no documentation pages, which load scripts from other hosts.
    app = FastAPI(openapi_url=None)

    @app.post("/predict")
    async def post_predict(
        request: Request,
        top: Annotated[int, Query(ge=0)] = 0,
        reject_below: Annotated[float | None, Query(ge=0, le=1)] = None,
    ) -> JSONResponse:
        images = await uploads.read_uploads(request, max_upload_bytes)
        future = batcher.submit(PredictionRequest(images, top, reject_below))
        rows, unreadable = await asyncio.wrap_future(future)
        if not unreadable:
            return _AsciiJsonResponse(rows)
        files = [{"index": index, "path": images[index].name} for index in unreadable]
        detail = format_unreadable(list(unreadable.values()))
        return _AsciiJsonResponse({"detail": detail, "unreadable": files}, 422)

    @app.get("/info")
    def get_info() -> JSONResponse:
        limits = {
            "upload_bytes": max_upload_bytes,
            "files": uploads.MAX_FILE_COUNT,
            "image_pixels": uploads.MAX_IMAGE_PIXEL_COUNT,
            "request_pixels": uploads.MAX_REQUEST_PIXEL_COUNT,
        }
        return _AsciiJsonResponse(_read_public_info(model_path) | {"limits": limits})

    @app.get("/healthz")
    def get_health() -> JSONResponse:
        if not read_model_info(model_path)["classes"]:
            raise HTTPException(503, _UNAVAILABLE_MESSAGE)
        return JSONResponse({"status": "ok"})

    @app.exception_handler(InputError)
    @app.exception_handler(OSError)
    async def report_unavailable(request: Request, error: Exception) -> JSONResponse:
        _LOGGER.error("%s", error)  # It names local paths, which clients must not see.
        return JSONResponse({"detail": f"{_UNAVAILABLE_MESSAGE} See the server's log."}, 503)

    return app


def _read_public_info(model_path: PathLike) -> dict[str, Any]:
    """Return the fields of `svcil info --json` that contain no local path."""
    info = read_model_info(model_path)
    config = info["config"]
    backbone = config["backbone.name"]
    return {
        **{
            name: info[name]
            for name in ("kind", "classes", "images", "memory_bytes", "format", "calibration")
        },
        "method": Path(config["method"]).name,
        "backbone": backbone if config.get("backbone.revision") else Path(backbone).name,
    }
