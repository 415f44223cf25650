"""The OpenAPI document, generated from the schemas of the request bodies."""

from collections.abc import Sequence
from importlib import metadata

from aiohttp.web import RouteDef
from pydantic.json_schema import models_json_schema

from ..api.routes import ENDPOINTS
from ..processing.schema import Json

RESPONSES = {
    "200": {"description": "The result; with `stream`, as server-sent events"},
    "default": {"description": "An error, with its cause in `error.message`"},
}


def build_document(utility_routes: Sequence[RouteDef]) -> Json:
    body_types = dict.fromkeys(endpoint.body_type for endpoint in ENDPOINTS.values())
    references, schemas = models_json_schema(
        [(body, "validation") for body in body_types], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, Json] = {}
    for route in utility_routes:
        operation = {"summary": route.handler.__doc__, "responses": RESPONSES}
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    for path, endpoint in ENDPOINTS.items():
        content = {"application/json": {"schema": references[endpoint.body_type, "validation"]}}
        body = {"requestBody": {"required": True, "content": content}}
        paths[path] = {"post": {"summary": endpoint.summary, "responses": RESPONSES} | body}
    return {
        "openapi": "3.1.0",
        "info": {"title": "cpullm-ipex", "version": metadata.version("cpullm-ipex")},
        "paths": paths,
        "components": {"schemas": schemas["$defs"]},
    }
